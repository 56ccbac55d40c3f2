"""The names under which version 0.1 pickled the hooks on a model's modules."""

from precisionwrap.runtime.casting import _alias_inputs, _cast_inputs

__all__ = ["_alias_inputs", "_cast_inputs"]
