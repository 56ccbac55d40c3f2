defaults:
  - policy: fp32_master
  - backend: auto
  - model: smollm2
  - dataset: default
  - optimizer: adamw
  - logger: none
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

nproc: 1              # ranks to start on this machine; under torchrun, leave it alone
replicas: 1           # hybrid sharding: copies of the model, each sharded over its share of the ranks
timeout_minutes: 180  # how long a rank waits for the others, as while one of them downloads the model

batch_size: 4         # rows per rank and micro-batch
grad_accum: 1         # micro-batches per step
max_seq_len: null     # null keeps every example whole; a number truncates to that many tokens
pack: false           # fill each row with several examples, which do not attend to each other

# Set one of these two. With neither, a run is one epoch of your data, or 30 steps of the demo's.
max_steps: null
epochs: null
schedule: cosine      # cosine | linear | constant
warmup: 0.1           # below 1, a share of the run; otherwise steps
min_lr: 0             # where the schedule ends
seed: 0

activations: keep     # keep | selective | recompute | offload
compile: auto         # torch.compile each repeated block: true | false | auto, which compiles under float8

eval_every: null      # steps; held-out loss is always measured before and after
keep_best: false      # keep an export of the evaluated step with the lowest held-out loss, in output_dir/best
sample_tokens: 48     # length of the sample generated at the end; 0 for none
profile: null         # a step whose torch profiler trace is written to output_dir

output_dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
save_every: null      # steps; SIGTERM, SIGINT and SIGHUP save in any case
save_minutes: 30      # also save when this long has passed since the last save; null for never
keep_checkpoints: 2   # the newest ones; null keeps all
resume: false         # true for the newest whole checkpoint in output_dir, or a path
dry_run: false        # print the plan and the training state per rank, and load no weights

# Hydra runs in every rank, so it writes nothing. Rank 0 makes the job's one folder.
hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: "${output_dir}", subdir: "${hydra.job.num}"}
