"""`frozen_dtype`: frozen weights that are held in 4 or 8 bits, and widened for the time that they are used.

Start with `PackedBase` in `base.py`. `choice.py` decides what is packed, and `formats.py` how.
"""
