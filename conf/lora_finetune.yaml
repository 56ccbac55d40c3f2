defaults:
  - full_finetune
  - _self_

# Any other field of peft's LoraConfig can be added, as in +lora.use_dora=true.
lora:
  rank: 16
  alpha: 32
  dropout: 0.0
  targets: all-linear   # or a list of module names, such as [q_proj, v_proj]
  merge: false          # also write output_dir/merged: base and adapters, added up and stored in fp32
  adapter: null         # a saved adapter to go on from, which brings its own settings

optimizer:
  lr: 2.0e-4
