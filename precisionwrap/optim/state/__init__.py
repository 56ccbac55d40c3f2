"""An inner optimizer's state: how it lies over shards, its 8-bit form, and saving and loading it."""
