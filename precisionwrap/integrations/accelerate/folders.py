"""The folders of `save_state`. accelerate writes its own files there, and this stands in place of optimizer.bin:

    precisionwrap/model-0.optimizer-0/    a checkpoint for each model and its part of an optimizer
    precisionwrap/contents.json           their names. A save removes it first, and writes it last.

accelerate writes over an earlier folder file by file, so that list is what says that all are from one save.
"""

import json
import re
import shutil
from pathlib import Path

from accelerate.utils import OPTIMIZER_NAME, RNG_STATE_NAME

from precisionwrap.checkpoint import folder as checkpoint_folder
from precisionwrap.errors import CheckpointError
from precisionwrap.integrations.session import Pair, Session
from precisionwrap.internals.files import write_atomically
from precisionwrap.runtime.runtime import runtime_of


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._ours = path, path / "precisionwrap"
        self._contents = self._ours / "contents.json"

    @property
    def is_stock(self) -> bool:
        """Whether the latest save to it was made without a policy."""
        if self._ours.is_dir():
            return (self.path / f"{OPTIMIZER_NAME}.bin").exists()
        # Other ranks may have written their random states before rank 0 began.
        return any(not file.name.startswith(RNG_STATE_NAME) for file in self.path.iterdir())

    @property
    def is_cut_short(self) -> bool:
        return not self.is_stock and not self._contents.exists()

    def require_stock_optimizer(self) -> None:
        if not (self.path / f"{OPTIMIZER_NAME}.bin").exists():
            raise CheckpointError(
                f"{self.path} has no optimizer state: neither {OPTIMIZER_NAME}.bin nor a {self._ours.name} folder. "
                "Copy all that save_state wrote. To load only the weights, do so before preparing the optimizer."
            )

    def begin(self) -> None:
        """On one rank, before accelerate writes."""
        self._ours.mkdir(parents=True, exist_ok=True)
        self._contents.unlink(missing_ok=True)
        for file in self.path.iterdir():
            if re.fullmatch(rf"{OPTIMIZER_NAME}(_\d+)?\.bin", file.name):
                file.unlink()

    def places(self, session: Session) -> dict[Pair, Path]:
        return {pair: self._ours / pair.name for pair in _pairs(session)}

    def finish(self, session: Session) -> None:
        """On one rank, once all else is written."""
        names = [pair.name for pair in _pairs(session)]
        write_atomically(self._contents, json.dumps(names).encode())
        for earlier in self._ours.iterdir():
            if earlier.name not in names and earlier.is_dir():
                checkpoint_folder.remove(earlier)

    def saved_places(self, session: Session) -> dict[Pair, Path]:
        """A script that only evaluates prepares no optimizer. It gets the weights from any of its model's."""
        saved = json.loads(self._contents.read_bytes())
        places = {}
        for pair in _pairs(session):
            if pair.optimizer is None:
                if names := [name for name in saved if name.startswith(pair.prefix)]:
                    places[pair] = self._ours / names[0]
            elif pair.name in saved:
                places[pair] = self._ours / pair.name
            else:
                raise CheckpointError(
                    f"{self.path} has no state for {pair.name}, only for {', '.join(saved) or 'frozen models'}. "
                    "Prepare the same models and optimizers as the run that saved it, in the same order."
                )
        return places


def _pairs(session: Session) -> list[Pair]:
    """A trainable model that no prepared optimizer holds may still have hidden bits and averages."""
    pairs = session.pairs()
    held = {pair.prefix for pair in pairs}
    for prefix, model in session.models.items():
        if prefix not in held and runtime_of(model).gradients.trainable:
            pairs.append(Pair(prefix, None))
    return pairs


def numbered(project: str, iteration: int) -> StateFolder:
    """Where `automatic_checkpoint_naming` puts a save."""
    return StateFolder(Path(project, "checkpoints", f"checkpoint_{iteration}"))


def newest_whole(project: str) -> StateFolder:
    whole = [folder for folder in _all_numbered(project) if not folder.is_cut_short]
    if not whole:
        raise CheckpointError(f"{Path(project, 'checkpoints')} holds no whole checkpoint. Start afresh.")
    return whole[-1]


def rotate(project: str, latest: StateFolder, limit: int) -> None:
    """Leave `limit` folders. accelerate would make room first, and a save that then failed could leave none."""
    others = [folder for folder in _all_numbered(project) if folder.path != latest.path]
    others.sort(key=lambda folder: not folder.is_cut_short)  # those go first, and then the oldest
    for folder in others[: max(0, len(others) + 1 - limit)]:
        shutil.rmtree(folder.path)


def _all_numbered(project: str) -> list[StateFolder]:
    """Oldest first."""
    numbers = []
    for path in Path(project, "checkpoints").glob("checkpoint_*"):
        match = re.fullmatch(r"checkpoint_(0|[1-9]\d*)", path.name)
        if match and path.is_dir():
            numbers.append(int(match[1]))
    return [numbered(project, number) for number in sorted(numbers)]
