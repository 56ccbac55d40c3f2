"""`save_state` and `load_state`. accelerate still handles the weights, schedulers, random states and hooks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import RNG_STATE_NAME

from precisionwrap.averages.ema import hand_over
from precisionwrap.errors import CheckpointError
from precisionwrap.integrations.accelerate import folders
from precisionwrap.integrations.accelerate.base import SessionAccelerator
from precisionwrap.integrations.accelerate.folders import StateFolder
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import runtime_of

_ON_EVERY_RANK = (
    "The weights are sharded, so make that call on every rank, outside `if accelerator.is_main_process`. "
    'Or pass backend="ddp".'
)


class SavingAccelerator(SessionAccelerator):
    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """Unless a model is sharded, this needs no collective, so a script may call it on rank 0 alone."""
        session, project = self.session, self.project_configuration
        alone = not session.is_sharded
        world = Group(session.world.device) if alone else session.world
        if not alone:
            session.meet("accelerator.save_state()", _ON_EVERY_RANK)
        with world.together():
            folder = self._folder_to_save_in(output_dir)
            places = folder.places(session)
            for runtime in session.runtimes:
                runtime.refuse_while_applied("accelerator.save_state()")
        with world.together():
            if self.is_main_process:
                folder.begin()

        with _replaced(project, "automatic_checkpoint_naming", False), self._without_optimizers():
            super().save_state(str(folder.path), *args, **kwargs)
        if self.is_main_process or not alone:
            session.save(places, extra=None, alone=alone)

        with world.together():
            if self.is_main_process:
                folder.finish(session)
                if project.automatic_checkpoint_naming and project.total_limit is not None:
                    folders.rotate(self.project_dir, folder, project.total_limit)
        return folder.path

    def _folder_to_save_in(self, output_dir: Any) -> StateFolder:
        if not self.project_configuration.automatic_checkpoint_naming:
            if output_dir is None:
                raise CheckpointError("save_state needs an output_dir, or automatic_checkpoint_naming.")
            return StateFolder(Path(output_dir))
        folder = folders.numbered(self.project_dir, self.save_iteration)
        # Each rank looks for its own file, since another may have begun this very save.
        own_file = folder.path / f"{RNG_STATE_NAME}_{self.state.process_index}.pkl"
        if own_file.exists() and not folder.is_cut_short:
            raise CheckpointError(
                f"{folder.path} exists already. Set accelerator.project_configuration.iteration to the number "
                "that this run's saves go on from."
            )
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Collective."""
        session = self.session
        session.meet("accelerator.load_state()")
        with session.world.together():
            folder = self._folder_to_load(input_dir)
            is_stock = folder.is_stock
            if is_stock and self._optimizers:
                folder.require_stock_optimizer()
            places = {} if is_stock else folder.saved_places(session)

        with nullcontext() if is_stock else self._without_optimizers():
            super().load_state(str(folder.path), *args, **kwargs)
        if is_stock:
            for runtime in session.runtimes:
                hand_over(runtime, [])  # averages start again from the loaded weights
            return
        # Only now, since these are checked against the frozen weights that accelerate has just loaded.
        opened = {pair: session.open(pair, path) for pair, path in places.items()}
        loaded = [
            prefix + tensor.name
            for prefix, model in session.models.items()
            for tensor in runtime_of(model).plan.tensors
        ]
        session.resume(opened, already_loaded=loaded)

    @contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        """Hide them from accelerate, which would save rank 0's state for all ranks.

        A script may have given one to `register_for_checkpointing` as well.
        """
        hidden = {id(each) for prepared in self._optimizers for each in (prepared, prepared.optimizer)}
        registered = [_NoState() if id(each) in hidden else each for each in self._custom_objects]
        with _replaced(self, "_optimizers", []), _replaced(self, "_custom_objects", registered):
            yield

    def _folder_to_load(self, input_dir: Any) -> StateFolder:
        if input_dir is None:
            if not self.project_configuration.automatic_checkpoint_naming:
                raise CheckpointError("load_state needs an input_dir, or automatic_checkpoint_naming.")
            return folders.newest_whole(self.project_dir)
        folder = StateFolder(Path(input_dir).expanduser())
        if not folder.path.is_dir():
            raise CheckpointError(f"{folder.path} is not a folder. Name one that save_state wrote.")
        if folder.is_cut_short:
            raise CheckpointError(f"{folder.path} is from a save that was cut short. Load an earlier one.")
        return folder


class _NoState:
    """Keeps an object's place among the registered ones, whose files are numbered."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
