# bf16_8bit, with each gradient used and freed during backward: the least memory.
_target_: precisionwrap.Policy
param_dtype: bfloat16
compute_dtype: bfloat16
reduce_dtype: float32
accumulate_dtype: null
buffer_dtype: float32
output_dtype: float32
autocast: null
keep_fp32: {norms: true, classes: [], names: [], outputs: []}
clip: {max_norm: null, norm_type: 2.0, max_growth: 2.0}
loss_scale: null
max_skipped_steps: 50
update: stochastic
state_dtype: int8
dither: true
seed: 0
float8: null
update_in_backward: true
reproducible: false
may_train: []
frozen_dtype: null
