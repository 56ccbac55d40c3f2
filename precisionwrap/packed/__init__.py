"""`frozen_dtype`: frozen weights that are held in 4 or 8 bits, and widened for the time that they are used."""
