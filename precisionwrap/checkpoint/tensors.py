"""Flat ranges of tensors, written and read with torch.distributed.checkpoint under their true shapes."""

import math
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from precisionwrap.checkpoint.checksums import Fingerprints, summing
from precisionwrap.errors import CheckpointError
from precisionwrap.internals.torch_private import DCP_RECORDS
from precisionwrap.ranks.group import Group
from precisionwrap.shards import arrangement


@dataclass(frozen=True)
class FlatRange:
    """The elements from `start` on of a flattened tensor."""

    values: Tensor
    shape: torch.Size
    start: int = 0

    def boxes(self) -> Iterator[tuple[dcp.ChunkStorageMetadata, Tensor]]:
        """The same elements as the rectangular chunks that DCP knows, each a view of `values`."""
        done = 0
        for offsets, sizes in arrangement.boxes(self.shape, self.start, self.start + len(self.values)):
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            yield chunk, self.values[done : done + math.prod(sizes)].view(sizes)
            done += math.prod(sizes)


def write(folder: Path, pieces: dict[str, FlatRange], world: Group) -> Fingerprints:
    """Each rank writes the pieces that it is given. Collective, and a failure is raised on all ranks."""
    writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    disk = writer.fs = _SummingFileSystem()  # which syncs each file itself
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                {},
                storage_writer=writer,
                planner=_Writing(pieces),
                process_group=world.group,
                no_dist=world.size == 1,
            )
    except dcp.CheckpointException as failure:
        # It is no Exception, and its text is one traceback for each rank.
        rank, (error, _) = min(failure.failures.items())
        raise OSError(f"rank {rank} could not write its part ({error.__context__ or error})") from None
    return disk.written


class _SummingFileSystem(FileSystem):
    """Through which torch's writer makes all its files."""

    def __init__(self) -> None:
        self.written: Fingerprints = {}

    def create_stream(self, path: Any, mode: str) -> Any:
        return summing(Path(path), self.written)

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.written[Path(new_path).name] = self.written.pop(Path(path).name)


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, FlatRange]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items, self._views = [], {}
        self._on_host = torch.empty(0)
        for key, piece in pieces.items():
            for chunk, view in piece.boxes():
                index = MetadataIndex(key, chunk.offsets)
                data = TensorWriteData(chunk, TensorProperties(dtype=view.dtype), piece.shape)
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._views[index] = view

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        # torch keeps every tensor that it has written until the file ends, which would put a rank's whole state
        # in host memory. It does not copy ahead here, so the last one is written by now and can be emptied.
        self._on_host.untyped_storage().resize_(0)
        self._on_host = self._views[write_item.index].detach().to("cpu", copy=True)
        return self._on_host


class Reader:
    """Reads any range of any saved tensor, on one rank alone."""

    def __init__(self, folder: Path) -> None:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        self._entries = metadata.state_dict_metadata
        self._storage = dcp.FileSystemReader(folder)
        self._storage.set_up_storage_reader(metadata, is_coordinator=True)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def dtype(self, key: str) -> torch.dtype:
        return self._entries[key].properties.dtype

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Tensor:
        entry = self._entries[key]
        values = torch.empty((entry.size.numel() if stop is None else stop) - start, dtype=self.dtype(key))
        boxes = list(FlatRange(values, entry.size, start).boxes())
        items = create_read_items_for_chunk_list(key, entry, [chunk for chunk, _ in boxes])
        self._storage.read_data(dcp.LoadPlan(items), _Reading([view for _, view in boxes])).wait()
        return values


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, views: list[Tensor]) -> None:
        super().__init__()
        self._views = views

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._views[index.index or 0]


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's index is a pickle. Admit its own records and nothing else, so that loading runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib") and name.endswith("Path"):  # where it was written, which is not used
            return PurePath
        if f"{module}.{name}" not in DCP_RECORDS:
            raise CheckpointError(f"The checkpoint's index refers to {module}.{name}, so it was not loaded.")
        return super().find_class(module, name)
