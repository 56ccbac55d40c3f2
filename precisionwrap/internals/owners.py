"""From a module or a tensor back to the object of ours that looks after it.

Our hooks are plain functions that ask such a table. A closure or a bound method would be copied and pickled with the
model, and would make torch.compile compile every block again.
"""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Owners(Generic[T]):
    """It goes by identity, and keeps neither side alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[T], weakref.ref[object]]] = {}

    def add(self, member: object, owner: T) -> None:
        key, entries = id(member), self._entries
        entries[key] = weakref.ref(owner), weakref.ref(member, lambda _: entries.pop(key, None))

    def get(self, member: object) -> T | None:
        entry = self._entries.get(id(member))
        return entry[0]() if entry else None

    def __contains__(self, member: object) -> bool:
        """Whether it has had an owner, alive or not."""
        return id(member) in self._entries
