"""What an export needs to know about a model, as plain data that a checkpoint can carry."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from precisionwrap.base import torch_private
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.values import sample_positions


def export_layout(runtime: Runtime) -> dict[str, Any]:
    """The weights file's name, each tensor's keys in it, and the text files that go beside it."""
    model: Any = torch_private.uncompiled(runtime.model)
    keys = {tensor.name: tensor.saved_names for tensor in runtime.plan.tensors if tensor.saved_names}
    if hasattr(model, "active_peft_config"):
        config = copy.deepcopy(model.active_peft_config)
        config.inference_mode = True
        # peft saves adapters without their name, and trained copies of modules under the module's own.
        adapter = re.compile(rf"(\.modules_to_save)?\.{re.escape(model.active_adapter)}(?=\.|$)")
        trainable = {tensor.name for tensor in runtime.plan.params if tensor.trainable}
        keys = {
            name: [adapter.sub("", key) for key in names]
            for name, names in keys.items()
            if name in trainable or adapter.search(name)
        }
        return {"file": "adapter_model.safetensors", "keys": keys, "texts": _texts(config)}
    if hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        texts = _texts(config)
        if getattr(model, "generation_config", None) is not None:
            texts["generation_config.json"] = model.generation_config.to_json_string()
        retied = getattr(model, "all_tied_weights_keys", None) or {}  # from_pretrained ties these again
        keys = {
            name: [key for key in names if key not in retied] or names[:1] for name, names in keys.items()
        }
        return {"file": "model.safetensors", "keys": keys, "texts": texts}
    return {"file": "model.safetensors", "keys": keys, "texts": {}}


def _texts(config: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return {file.name: file.read_text(encoding="utf-8") for file in sorted(Path(folder).iterdir())}


def gather_origins(runtime: Runtime) -> dict[str, Any]:
    """A sample of each trainable weight as training found it, and the dtype that it was dithered in."""
    mine = {}
    for shard in runtime.shards():
        if shard.origin is not None and shard.owner:
            positions = sample_positions(shard.plan.numel)
            here = (positions >= shard.start) & (positions < shard.stop)
            if here.any():
                mine[shard.name] = (here.nonzero().flatten().tolist(), shard.origin[here].tolist())
    parts = runtime.world.gather(mine)
    origins = {}
    for shard in runtime.shards():
        if shard.origin is not None:
            values, plan = torch.zeros_like(shard.origin), shard.plan
            for indices, numbers in (part[shard.name] for part in parts if shard.name in part):
                values[indices] = torch.tensor(numbers)
            dithered = plan.dithered
            origins[shard.name] = {
                "values": values,
                "dithered": dtype_name(plan.original_dtype) if dithered else None,
            }
    return origins
