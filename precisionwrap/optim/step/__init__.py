"""One step of a wrapped optimizer.

`verdict` measures the gradients, and says what each is to be multiplied by: a `Batch`. `driver` hands each inner
optimizer's part of that to its `Stepper`, which `choice` has chosen: `stock`, `fused`, `chunked` or `whole_tensor`.
A new way to step is one more subclass of `Stepper`, and a line in `choice`.
"""
