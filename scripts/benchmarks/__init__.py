"""Speed, memory and convergence, each beside a peer in the same run. See docs/measurements.md."""
