"""Tools for working on precisionwrap. Run each from the root of a clone, with `python -m`."""
