"""One step: judging the gradients, and the four `Stepper`s that update weights by them."""
