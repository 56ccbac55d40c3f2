"""The state of a model's gradients, from the start of backward to the step."""
