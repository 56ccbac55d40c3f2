"""Lists of tensors and numbers, made short enough to read."""

import re
from collections.abc import Iterable

from precisionwrap.internals.modules import starred


def grouped(names: Iterable[str]) -> list[str]:
    """One entry for a tensor in all its layers: `layers.*.mlp.weight (32)`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(starred(name), []).append(name)
    return [f"{pattern} ({len(group)})" if len(group) > 1 else group[0] for pattern, group in groups.items()]


def by_layer(names: Iterable[str], most: int = 48) -> dict[str, list[str]]:
    """Tensors under their numbered block, or else their module. Beyond `most`, neighbours share a row."""
    layers: dict[str, list[str]] = {}
    for name in names:
        block = re.match(r"(.*?\.)??\d+(?=\.)", name)
        layers.setdefault(block[0] if block else name.rpartition(".")[0] or name, []).append(name)
    labels, size = list(layers), -(-len(layers) // most) or 1
    rows = [labels[start : start + size] for start in range(0, len(labels), size)]
    return {
        f"{row[0]} +{len(row) - 1}" if len(row) > 1 else row[0]: [
            name for label in row for name in layers[label]
        ]
        for row in rows
    }


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def percent(share: float) -> str:
    """With more digits near 0 and 100, so that only all is 100% and only none is 0%."""
    if 0.99 < share < 1:
        return f"{min(share, 0.999):.1%}"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
