"""What a block keeps for backward, and what it computes again."""

import weakref
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from precisionwrap.internals import versions
from precisionwrap.internals.nested import tensors_in
from recipes.errors import RecipeError, explained

# By the start of their names, because each device has attention kernels of its own. Not bmm: eager
# attention's scores come from it, and they grow with the square of the length.
COSTLY = ("aten.mm.", "aten.addmm.", "aten._scaled_mm", "aten._grouped_mm", "aten._scaled_dot_product")


def checkpoint_blocks(model: Any, activations: str) -> None:
    if activations == "keep":
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if activations == "selective":
        options["context_fn"] = _selective_contexts
    with explained(f"activations is {activations!r}", "Use activations=keep.", ValueError):
        versions.enable_checkpointing(model, options, offload=activations == "offload")
    model.disable_input_require_grads()  # only reentrant checkpointing needs it


def _selective_contexts() -> Any:
    kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def choose(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = str(operation)
        if name.startswith(COSTLY):
            kept.update(tensor.untyped_storage() for tensor in tensors_in(context.op_output))
            return CheckpointPolicy.MUST_SAVE
        # torch's own check misses a write to a linear layer's output, and the gradients come out wrong.
        written = (args[:1] if "_." in name else (), kwargs.get("out"))
        if any(tensor.untyped_storage() in kept for tensor in tensors_in(written)):
            raise RecipeError(
                f"activations is 'selective', but this model overwrites a product that it keeps ({name}). "
                "Use activations=recompute."
            )
        return CheckpointPolicy.PREFER_RECOMPUTE

    return versions.selective_contexts(choose)
