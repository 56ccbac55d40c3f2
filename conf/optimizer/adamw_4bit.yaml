# torchao's AdamW with 4-bit moments. docs/recipes.md says what it cannot promise.
_target_: torchao.optim.AdamW4bit
lr: 2.0e-5
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
