"""What is known of diffusers' models."""

from torch import nn


def blocks_used_from_outside(model: nn.Module) -> set[nn.Module]:
    """Blocks with a part that the model calls directly, and not through the block's forward.

    A DiT embeds the timestep for its last layer with `transformer_blocks[0].norm1.emb`.
    """
    found = set()
    for module in model.modules():
        blocks = getattr(module, "transformer_blocks", None)
        if isinstance(blocks, nn.ModuleList) and len(blocks) and hasattr(module, "proj_out_1"):
            found.add(blocks[0])
    return found
