"""Rewriting the record of an update so that it takes two neighbouring elements at a time.

AVX2 has no instruction that narrows 32-bit lanes to 16, so a compiler spends a fifth of a bf16 update on shuffles.
But two neighbours in bf16 are one 32-bit word, which a shift and a mask take apart. The arithmetic stays the same.
"""

import torch

from precisionwrap.codegen.trace import KEY_SIZE, Operation, Trace, Value

_WORD_OF = {
    torch.int16: torch.int32,
    torch.int8: torch.int16,
}  # holds two elements, the first in its low bits


def can_pair(trace: Trace) -> bool:
    return all(dtype in _WORD_OF for dtype in trace.tensors.values())


def paired(trace: Trace) -> Trace:
    """The same update on tensors of words. Its `index` is that of a word's first element."""
    pairs = Trace()
    pairs.scalar_count = trace.scalar_count
    pairs.tensors = {position: _WORD_OF[dtype] for position, dtype in trace.tensors.items()}

    # For each name in `trace`, what stands for it in the first and in the second element.
    inputs = [Value(pairs, f"scalar{i}", torch.float32) for i in range(trace.scalar_count)]
    inputs += [Value(pairs, f"key{i}", torch.int32) for i in range(KEY_SIZE)]
    index = Value(pairs, "index", torch.int32)
    both = {value.name: (value, value) for value in inputs} | {"index": (index, index + 1)}

    for operation, name in trace.results.items():
        both[name] = _for_both(pairs, operation, both)
    for store in trace.stores:
        tensor, name = store.operands
        (first, second), bits = both[name], 8 * store.dtype.itemsize
        word = ((first & (2**bits - 1)) | (second << bits)).to(_WORD_OF[store.dtype])
        pairs.stores.append(Operation("store", word.dtype, (tensor, word.name)))
    return pairs


def _for_both(
    pairs: Trace, operation: Operation, both: dict[str, tuple[Value, Value]]
) -> tuple[Value, Value]:
    """Record one operation for each element. Narrow integers stay in 32 bits until their word is stored."""
    kind, dtype, operands = operation
    if kind == "constant":
        constant = pairs.record(kind, dtype, *operands)
        return constant, constant
    if kind == "load":
        word, bits = pairs.record(kind, _WORD_OF[dtype], *operands).int(), 8 * dtype.itemsize
        return (word << (32 - bits)) >> (32 - bits), word >> bits  # shifts to the right extend the sign
    if kind == "cast" and dtype in _WORD_OF:
        return both[operands[0]]
    first, second = (pairs.record(kind, dtype, *(both[name][i].name for name in operands)) for i in (0, 1))
    return first, second
