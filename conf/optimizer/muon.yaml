# Muon for the hidden matrices, and AdamW for embeddings, the output head, norms and biases.
_target_: torch.optim.Muon
lr: 2.0e-5                     # of both
weight_decay: 0.01             # on matrices only
momentum: 0.95
adjust_lr_fn: match_rms_adamw  # so that a rate tuned for AdamW suits it
rest:
  _target_: torch.optim.AdamW
  betas: [0.9, 0.999]
  eps: 1.0e-8
  fused: true
