"""accelerate under a policy."""
