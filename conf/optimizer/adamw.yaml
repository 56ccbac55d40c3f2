_target_: torch.optim.AdamW
lr: 2.0e-5
weight_decay: 0.01   # on matrices only
betas: [0.9, 0.999]
eps: 1.0e-8
fused: true
