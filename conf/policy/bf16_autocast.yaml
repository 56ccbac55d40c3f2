# torch AMP's own numbers, on any backend.
_target_: precisionwrap.Policy
param_dtype: float32
compute_dtype: float32
reduce_dtype: float32
accumulate_dtype: null
buffer_dtype: float32
output_dtype: float32
autocast: bfloat16
keep_fp32: {norms: false, classes: [], names: [], outputs: []}
clip: {max_norm: auto, norm_type: 2.0, max_growth: null}
loss_scale: null
max_skipped_steps: 50
update: nearest
state_dtype: null
dither: true
seed: 0
float8: null
update_in_backward: false
reproducible: false
may_train: []
frozen_dtype: null
