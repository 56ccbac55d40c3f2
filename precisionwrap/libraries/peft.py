"""What is known of peft's adapters."""

import re

# What peft inserts into the name of a weight that it wraps.
_INSERTED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def name_in_base_model(name: str) -> str:
    """A tensor's name without the parts that an adapter has put into the middle of it."""
    return _INSERTED.sub("", name)
