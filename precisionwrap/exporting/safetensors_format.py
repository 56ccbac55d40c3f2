"""The parts of safetensors' format that a writer needs who never holds a whole tensor."""

import json
import struct
from typing import Any

from precisionwrap.exporting.sources import Spec
from precisionwrap.shards.files import DTYPES


def split_file(
    name: str, specs: dict[str, Spec], limit: int | None
) -> tuple[dict[str, list[str]], str | None]:
    """The keys of each file, if no file is to pass `limit` bytes, and the index that several files need."""
    if limit is None or sum(map(_bytes, specs.values())) <= limit:
        return {name: list(specs)}, None
    from huggingface_hub import split_state_dict_into_shards_factory

    pattern = name.replace(".safetensors", "{suffix}.safetensors")
    split = split_state_dict_into_shards_factory(
        specs, get_storage_size=_bytes, filename_pattern=pattern, max_shard_size=limit
    )
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    return split.filename_to_tensors, json.dumps(index, indent=2, sort_keys=True) + "\n"


def safetensors_header(specs: dict[str, Spec], metadata: dict[str, str]) -> bytes:
    """What comes before the tensors' bytes. safetensors' own writer needs every tensor in memory at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key, spec in specs.items():
        span = [offset, offset + _bytes(spec)]
        header[key] = {"dtype": codes[spec.dtype], "shape": list(spec.shape), "data_offsets": span}
        offset += _bytes(spec)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors start on a multiple of 8
    return struct.pack("<Q", len(text)) + text


def _bytes(spec: Spec) -> int:
    return spec.shape.numel() * spec.dtype.itemsize
