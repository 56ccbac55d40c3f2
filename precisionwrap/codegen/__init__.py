"""Update and norm kernels, written in C or Triton from a record of the eager code, and launched over many tensors."""
