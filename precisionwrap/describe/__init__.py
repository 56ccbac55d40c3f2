"""What a policy does to a model, as a table, and the memory that it will take.

As an attribute, `precisionwrap.describe` is the function. So reach this package by `from ... import`.
"""

from precisionwrap.describe.table import describe, preview

__all__ = ["describe", "preview"]
