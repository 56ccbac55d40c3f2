"""How gradients are added up over ranks and over micro-batches."""
