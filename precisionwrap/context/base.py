"""What the rest of the package, and a recipe, may ask of a model's context."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from precisionwrap.context.trade import Traders
from precisionwrap.internals.nested import map_tensors


class Context:
    """Every runtime has one, so that no caller has to ask whether there is a split. In this one there is none."""

    def __init__(self, traders: Traders) -> None:
        self.traders = traders
        self._head_takes_whole = False

    @contextmanager
    def whole_head(self) -> Iterator[None]:
        """Inside this, the head and the loss get the whole sequence: for code that replaces them, or reads logits."""
        before, self._head_takes_whole = self._head_takes_whole, True
        try:
            yield
        finally:
            self._head_takes_whole = before

    def share(self, function: Callable[..., Any], *per_token: Any) -> Any:
        """`function(*per_token)`, of which each rank of the group computes a slice. Collective.

        Every tensor among the arguments and the results has a row for each token.
        """
        traders, length = self.traders, len(per_token[0])
        if traders.size == 1 or length < traders.size:
            return function(*per_token)
        results = function(*map_tensors(lambda whole: traders.cut(whole, 0), per_token))
        return map_tensors(lambda mine: traders.join(mine, 0, length), results)
