"""accelerate under a policy: `wrap_accelerator`, and what a Trainer's accelerator shares with it."""
