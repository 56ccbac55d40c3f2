"""What happens around each forward and backward of a wrapped model."""
