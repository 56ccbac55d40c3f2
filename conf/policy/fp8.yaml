# fp32 weights with float8 linear layers, for H100 and later.
_target_: precisionwrap.Policy
param_dtype: float32
compute_dtype: bfloat16
reduce_dtype: float32
accumulate_dtype: null
buffer_dtype: float32
output_dtype: float32
autocast: null
keep_fp32: {norms: true, classes: [], names: [], outputs: []}
clip: {max_norm: auto, norm_type: 2.0, max_growth: null}
loss_scale: null
max_skipped_steps: 50
update: nearest
state_dtype: null
dither: true
seed: 0
float8: {recipe: tensorwise, emulate: false}
update_in_backward: false
reproducible: false
may_train: []
frozen_dtype: null
