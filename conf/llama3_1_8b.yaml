# The set-up of pytorch/torchtune#2254, which barely learns in pure bf16:
# Llama 3.1 8B, Adam at 6e-7, 8 micro-batches, and the policy's clipping at 1.0.
#   python -m recipes.full_finetune --config-name llama3_1_8b nproc=8 policy=bf16_sr dry_run=true
defaults:
  - full_finetune
  - override model: llama3_1_8b
  - _self_

optimizer:
  lr: 6.0e-7
  weight_decay: 0.0   # without decay, AdamW is Adam

batch_size: 2
grad_accum: 8
max_seq_len: 4096
schedule: constant
warmup: 0
activations: recompute
