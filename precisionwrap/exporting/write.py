"""`export`: the files that a model's own `save_pretrained` would write, streamed from shards or a checkpoint."""

import functools
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from precisionwrap.errors import CheckpointError, some
from precisionwrap.exporting.folder import ExportFolder
from precisionwrap.exporting.layout import Layout
from precisionwrap.exporting.safetensors_format import safetensors_header, split_file
from precisionwrap.exporting.sources import LiveSource, Source, Spec
from precisionwrap.exporting.trace import export_layout
from precisionwrap.model_libraries import diffusers, peft, transformers_files
from precisionwrap.numerics.noise import chunks
from precisionwrap.policy import fields
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.values import narrow

CHUNK = 1 << 22  # elements at a time, which bounds the temporaries
LARGEST_FILE = {"transformers": transformers_files.LARGEST_FILE, "diffusers": diffusers.LARGEST_FILE}


@torch.no_grad()
def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Write weights that `from_pretrained` or `load_state_dict` reads without this package. Collective.

    A model of transformers, peft or diffusers gets the files and names that its `save_pretrained` would give it.
    `dtype=None` keeps the storage dtypes. Trained weights are narrowed without bias.
    """
    runtime = runtime_of(model)
    runtime.backend.meetings.meet("export()")
    runtime.plan.notice_buffers(runtime.model)
    world = runtime.ranks.all
    write_export(
        Path(path).expanduser(), export_layout(runtime, world), LiveSource(runtime, world), dtype, world
    )


def write_export(
    path: Path,
    layout: Layout,
    source: Source,
    dtype: torch.dtype | str | None,
    world: Group,
    files: Mapping[str, Tensor] | None = None,
) -> None:
    """`files` were saved with a checkpoint, and take the place of any of the layout's that have their names."""
    files = files or {}
    with world.together():
        values = _Rounded(layout, source, None if dtype is None else fields.dtype("dtype", dtype))
        if world.rank == 0:
            _refuse_adapters_folder(path, layout)

    out = ExportFolder(path, world)
    try:
        for name, tensors in layout.weights.items():
            _write_weights(
                out, name, tensors, values, LARGEST_FILE.get(layout.library), layout.metadata.get(name, {})
            )
        for name, content in files.items():
            out.append(name, content)
        for name, text in layout.texts.items():
            if name in files:
                continue
            if name == "config.json" and layout.library == "transformers":
                text = transformers_files.with_dtype(text, fields.dtype_name(values.commonest_dtype()))
            out.append(name, text.encode())
        with world.together():
            values.refuse_overflow()
            out.commit()
    finally:
        out.discard()


def _refuse_adapters_folder(path: Path, layout: Layout) -> None:
    if layout.library != "peft" and os.path.isfile(path / peft.CONFIG_FILE):
        raise CheckpointError(
            f"{path} holds an adapter, which from_pretrained would add to this model. "
            f"Export to another folder, or remove {peft.CONFIG_FILE}."
        )


def _write_weights(
    out: ExportFolder,
    name: str,
    tensors: dict[str, Arrangement],
    values: "_Rounded",
    limit: int | None,
    metadata: dict[str, str],
) -> None:
    """One safetensors file, or several and their index if it would pass `limit` bytes."""
    specs = {key: values.spec(arrangement) for key, arrangement in tensors.items()}
    files, index = split_file(name, specs, limit)
    for file, keys in files.items():
        # The widest first, which keeps every tensor aligned in a file that allows no gaps.
        keys = sorted(keys, key=lambda key: -specs[key].dtype.itemsize)
        out.append(file, safetensors_header({key: specs[key] for key in keys}, metadata))
        for key in keys:
            for start, stop in chunks(0, tensors[key].numel, CHUNK):
                out.append(file, tensors[key].read(start, stop, values.read).to(specs[key].dtype))
    if index is not None:
        out.append(f"{name}.index.json", index.encode())


class _Rounded:
    """A source's values in the export's dtypes."""

    def __init__(self, layout: Layout, source: Source, target: torch.dtype | None) -> None:
        self._source, self._computed = source, layout.computed
        self._specs = source.specs(layout.model_sources())
        self._specs |= {name: Spec(tensor.shape, tensor.dtype) for name, tensor in layout.computed.items()}
        self._dtypes = {name: spec.dtype for name, spec in self._specs.items()}
        if target is not None:
            protected = set(layout.protected.get(fields.dtype_name(target), ()))
            for name, spec in self._specs.items():
                if spec.is_castable:
                    self._dtypes[name] = torch.float32 if name in protected else target
        self._overflows: set[str] = set()

    def spec(self, arrangement: Arrangement) -> Spec:
        dtype = functools.reduce(torch.promote_types, (self._dtypes[name] for name in arrangement.sources()))
        return Spec(torch.Size(arrangement.shape), dtype)

    def commonest_dtype(self) -> torch.dtype:
        sizes = Counter({torch.float32: 0})
        for name, spec in self._specs.items():
            if spec.is_castable:
                sizes[self._dtypes[name]] += spec.shape.numel()
        return sizes.most_common(1)[0][0]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """A range of a source. It is longer than `CHUNK` only where the files hold a matrix transposed."""
        pieces = [self._read_chunk(name, *chunk) for chunk in chunks(start, stop, CHUNK)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _read_chunk(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._computed:
            stored = exact = self._computed[name][start:stop]
        else:
            stored, exact = self._source.read(name, start, stop)
        dtype, dithered = self._dtypes[name], self._source.dithered
        if dtype == stored.dtype and (exact is stored or dithered.get(name) == dtype):
            rounded = stored
        elif name in dithered:
            rounded = narrow(exact, dtype, dithered[name], self._source.draw, f"export:{name}", start)
        else:
            rounded = exact.to(dtype)
        if dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            self._overflows.add(name)
        return rounded

    def refuse_overflow(self) -> None:
        if self._overflows:
            raise CheckpointError(
                f"{some(sorted(self._overflows))} would overflow float16. Export in bfloat16 or float32."
            )
