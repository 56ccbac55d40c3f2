"""Moving averages of the weights: `Ema`, and those that a script keeps with other libraries' tools."""
