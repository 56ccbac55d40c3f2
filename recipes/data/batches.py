"""Each rank's share of a step's rows, as tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from precisionwrap.tools import Group
from recipes.data.tokens import Tokens

IGNORE = -100
WIDTH_STEP = 64  # cuDNN's attention builds a plan for every width that it has not seen

Row = list[Tokens]


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Padding is on the right, where causal attention needs no mask to ignore it.

    Attributes:
        inputs: For the model's forward. The labels are unshifted, as transformers takes them.
        attention_mask: For a model that needs one all the same. `None` if nothing is padded.
        predictors: Flat positions of the tokens that come before a target.
        targets: The token that each of those must predict.
        weight: How many targets count. It is 0 where a rank only keeps the others company.
    """

    inputs: dict[str, Tensor]
    attention_mask: Tensor | None
    predictors: Tensor
    targets: Tensor
    weight: int


@dataclass(frozen=True)
class Collator:
    """Makes batches. On an accelerator their widths are rounded up, though never past `max_width`.

    `world` is the ranks that each read another share of the data.
    """

    pad_id: int
    world: Group
    batch_size: int
    max_width: int = 0

    def share(self, rows: Sequence[Row]) -> list[Batch]:
        """This rank's micro-batches of `rows`. Every rank gets as many, since a forward is collective."""
        # Neighbours in length pad least, and keep ranks from waiting for each other.
        rows = sorted(rows, key=count_tokens, reverse=True)
        size, ranks = self.batch_size, self.world.size
        groups = [
            rows[at + self.world.rank : at + size * ranks : ranks] for at in range(0, len(rows), size * ranks)
        ]
        return self._batches(groups, filler=rows[-1])

    def share_by_number(self, rows: Sequence[Row], count: int = 0) -> list[Batch]:
        """As `share`, but micro-batch number `index * ranks + rank` is the same on any number of ranks.

        Where the rows run out, the numbers below `count` are still filled, so that every layout runs them all.
        """
        rows = sorted(rows, key=count_tokens, reverse=True)
        size, ranks = self.batch_size, self.world.size
        each = math.ceil(max(count, math.ceil(len(rows) / size)) / ranks)
        groups = [rows[n * size : (n + 1) * size] for n in range(self.world.rank, each * ranks, ranks)]
        return self._batches(groups, filler=rows[-1])

    def _batches(self, groups: Sequence[Sequence[Row]], filler: Row) -> list[Batch]:
        return [self(group) if group else self([filler], counts=False) for group in groups]

    def __call__(self, rows: Sequence[Row], counts: bool = True) -> Batch:
        lengths = np.array([count_tokens(row) for row in rows])
        width = self.width(int(lengths.max()))
        ids = np.full((len(rows), width), self.pad_id, np.int64)
        labels, positions = np.full_like(ids, IGNORE), np.zeros_like(ids)
        for index, row in enumerate(rows):
            at = 0
            for tokens in row:
                span = np.s_[index, at : at + len(tokens.ids)]
                ids[span], labels[span] = tokens.ids, np.where(tokens.is_target, tokens.ids, IGNORE)
                positions[span] = np.arange(len(tokens.ids))
                at += len(tokens.ids)
            positions[index, at:] = np.arange(width - at)
        inputs = {"input_ids": ids, "labels": labels}
        if any(len(row) > 1 for row in rows):
            inputs["position_ids"] = positions  # transformers lets no attention cross a restart
        # Found here, on the host: on the device their number would cost a read.
        targets = np.flatnonzero(labels != IGNORE)
        return Batch(
            {name: self._send(values) for name, values in inputs.items()},
            self._send((np.arange(width) < lengths[:, None]).astype(np.int64))
            if lengths.min() < width
            else None,
            self._send(targets - 1),
            self._send(labels.ravel()[targets]),
            len(targets) * counts,
        )

    def width(self, longest: int) -> int:
        if self.world.device.type == "cpu":
            return longest
        return max(longest, min(math.ceil(longest / WIDTH_STEP) * WIDTH_STEP, self.max_width))

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.world.device, non_blocking=True)


def count_tokens(row: Row) -> int:
    return sum(len(tokens.ids) for tokens in row)


def count_targets(rows: Sequence[Row]) -> int:
    return sum(int(tokens.is_target.sum()) for row in rows for tokens in row)
