"""`load_checkpoint`."""

import os
import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precisionwrap.averages.ema import Ema, hand_over
from precisionwrap.checkpoint import average, folder, frozen, module_state, packed, weights
from precisionwrap.checkpoint.folder import STATE_FILE, Manifest
from precisionwrap.checkpoint.optimizer_state import OptimizerState
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.errors import CheckpointError, warn
from precisionwrap.optim.state.restore import Conversions
from precisionwrap.policy import Policy, as_plain, fields
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.values import dither_together


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    ema: Ema | None = None,
) -> Any:
    """Load a checkpoint from any backend, world size and policy. Returns its `extra`. Collective.

    Every check comes first, so an error leaves the model, the optimizer and the average as they were.
    """
    runtime = runtime_of(model)
    checkpoint = Checkpoint(Path(path), runtime, optimizer)
    if ema is not None:
        with runtime.ranks.all.together():
            average.require_own(ema, runtime)
            average.check(checkpoint.averages, runtime, path)
    checkpoint.load()

    if ema is not None:
        saved = checkpoint.read_average(0)
        if saved.dtype != (dtype := ema.saved().dtype):
            warn(
                f"{path} holds an average in {dtype_name(saved.dtype)}, which was converted to {dtype_name(dtype)}."
            )
        ema.restore(saved)
    for other in runtime.emas:
        if other is not ema and not other.has_averaged:
            other.restart()
    if ema is None and any(other.has_averaged for other in runtime.emas):
        warn(
            f"{path} was loaded without ema, so the model's Ema still averages the weights from before. "
            "Pass ema=ema, or build the Ema after loading."
        )
    return checkpoint.extra


class Checkpoint:
    """One that is whole, and fits a model and its optimizer. Making it is collective, and changes nothing."""

    def __init__(self, path: Path, runtime: Runtime, optimizer: Optimizer | None = None) -> None:
        self._path, self._runtime = path, runtime
        runtime.backend.meetings.meet("load_checkpoint()")
        runtime.plan.notice_buffers(runtime.model)
        self._manifest, data = folder.verify(path, runtime.ranks.all)
        with runtime.ranks.all.together():
            runtime.refuse_while_applied("load_checkpoint()")
            self._reader, self._state = Reader(data), read_state(data)
            weights.check(runtime, self._manifest, path)
            packed.require_same_format(runtime, self._manifest, path)
            self._moments = None if optimizer is None else OptimizerState(optimizer, runtime)
            if self._moments and self._state["optimizer"] is None:
                raise CheckpointError(f"{path} holds no optimizer state. Load it without the optimizer.")
            if self._moments:
                self._moments.check(self._state["optimizer"])
        frozen.require_same(runtime, self._state["frozen"], path)
        self.extra: Any = self._state["extra"]
        self.averages: list[dict[str, Any]] = self._state["averages"]

    @torch.no_grad()
    def load(self, already_loaded: Collection[str] = ()) -> None:
        """Give the model and the optimizer their state. Collective.

        A framework may have loaded some names from a file of its own. Where a script's hooks have made those differ
        from the checkpoint's, the script's values stay.
        """
        runtime, state = self._runtime, self._state
        changes = _policy_changes(self._manifest, runtime.policy)
        runtime.release()
        # Under its own policy a checkpoint holds every bit. Under another it may need noise, which must be fresh.
        runtime.updates, runtime.reloads = state["updates"], state["reloads"] + (1 if changes else 0)
        shards = weights.shards_to_load(runtime, self._reader, already_loaded)
        converted: Conversions = set()
        with runtime.ranks.all.together():
            notes = weights.load(runtime, shards, self._reader, state["dithered"], converted)
            weights.load_buffers(runtime, self._manifest, self._reader, already_loaded, converted)
            module_state.restore(
                runtime.model, {k: v for k, v in state["modules"].items() if k not in already_loaded}
            )
            if self._moments:
                self._moments.restore(state["optimizer"], self._reader, converted)
        runtime.backend.note_change([shard for shard in shards if shard.plan.trainable])
        if changes:
            dither_together(shards, runtime.draw, runtime.ranks.all)
            notes |= {f"{what} from {dtype_name(a)} to {dtype_name(b)}" for what, a, b in converted}
            warn(
                f"{self._path} was saved under another policy ({'; '.join(changes)}). "
                f"Converted: {', '.join(sorted(notes)) or 'nothing'}."
            )

    def read_average(self, index: int) -> average.Average:
        with self._runtime.ranks.all.together():
            return average.read(index, self.averages[index], self._runtime, self._reader)

    def fill_emas(self) -> None:
        """For a framework: give each of the model's `Ema`s its saved average, now or when it is made. Collective."""
        if self.averages:
            average.check(self.averages, self._runtime, self._path)
        hand_over(self._runtime, [self.read_average(index) for index in range(len(self.averages))])


def read_state(data: Path) -> dict[str, Any]:
    """The state file, with what earlier formats lack filled in."""
    try:
        state = torch.load(data / STATE_FILE, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{data / STATE_FILE} could be loaded only by running code, so it was not."
        ) from None
    if "origins" in state:  # formats 1 and 2
        wrapper = state["optimizer"] and state["optimizer"]["wrapper"]
        state = {"frozen": {}, "computed": {}, "reloads": 0, "modules": {}, "files": {}} | state
        state["dithered"] = {name: origin["dithered"] for name, origin in state["origins"].items()}
        state["averages"] = [state["average"]] if state.get("average") else []
        state["updates"] = wrapper["steps"] if wrapper else 0
    state["dithered"] = {
        name: dtype and fields.dtype(name, dtype) for name, dtype in state["dithered"].items()
    }
    return state


def _policy_changes(manifest: Manifest, policy: Policy) -> list[str]:
    saved = as_plain(Policy(**manifest["policy"]))  # a field that it predates takes its default
    if manifest["format"] < 3 and saved["clip"]["max_norm"] == 1 and policy.clip.max_norm == "auto":
        saved["clip"]["max_norm"] = "auto"  # what the presets then had
    return [f"{key} was {saved[key]}" for key, value in as_plain(policy).items() if saved[key] != value]
