"""`compile`: block by block, so that one graph serves them all and communication stays outside it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from precisionwrap.internals import torch_private
from precisionwrap.tools import warn
from recipes.errors import brief
from recipes.model.activations import COSTLY

Forward = Callable[..., Any]

# Past torch's limit of 8, blocks would run eagerly. A mask or none, one row or several, a first and a later
# width, and each kind of block all multiply the count.
MOST_GRAPHS = 64


def compile_blocks(blocks: list[nn.Module], activations: str) -> None:
    """This checkpoints the blocks too: where transformers puts its checkpoint depends on its version."""
    torch.compiler.config.recompile_limit = max(MOST_GRAPHS, torch.compiler.config.recompile_limit)
    # The `kernels` package sets and resets a variable around attention, and routers' logits are put on a list.
    torch_private.allow_side_effects_in_compiled_checkpoints()
    runner = _BlockRunner(activations)
    for block in blocks:
        own = block.forward
        block.forward = functools.update_wrapper(functools.partial(runner, own, torch.compile(own)), own)


class _BlockRunner:
    """Runs the forward of each of a model's blocks.

    A checkpoint around compiled code takes any block, and recomputes it all. Only `selective` needs the
    checkpoint inside the graph, and so a block that traces without a break.
    """

    def __init__(self, activations: str) -> None:
        self._activations = activations
        self._inside_graph = activations == "selective"
        self._selective = torch.compile(_selective, fullgraph=True)

    def __call__(self, eager: Forward, compiled: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # evaluation and sampling are too short to repay graphs of their own
            return eager(*args, **kwargs)
        if self._activations == "keep":
            return compiled(*args, **kwargs)
        if self._inside_graph:
            try:
                return self._selective(eager, args, kwargs)
            except torch_private.graph_break_errors() as error:
                # It was raised while tracing, so nothing has run yet.
                self._inside_graph = False
                warn(
                    "This model's blocks do not trace whole, so they are compiled in pieces, and backward "
                    f"computes all of each again. The cause: {brief(error)}"
                )
        with _on_host() if self._activations == "offload" else contextlib.nullcontext():
            return checkpoint(functools.partial(compiled, **kwargs), *args, use_reentrant=False)


def _selective(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def block(*inputs: Any) -> Any:
        return forward(*inputs, **kwargs)

    return checkpoint(block, *args, use_reentrant=False, context_fn=_selective_contexts)


def _on_host() -> torch.autograd.graph.save_on_cpu:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return torch.autograd.graph.save_on_cpu(pin_memory=device.type != "cpu", device_type=device.type)


def _selective_contexts() -> Any:
    """Unlike eager code, a graph overwrites nothing, so a kept product needs no guard."""

    def choose(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        # To recompute noise, a graph saves the generator's state. On FSDP2, torch 2.13 crashes on that.
        is_random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
        is_kept = is_random or str(operation).startswith(COSTLY)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)
