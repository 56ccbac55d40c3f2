"""Lightning's checkpoints. The file holds whole weights, so `load_from_checkpoint` reads it as ever.

What only a resume needs, in a form that loads on any backend, stands in a folder beside it. There each save has a
subfolder, named by a token that the file holds too. An earlier one is removed only once the file has been replaced.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from precisionwrap.errors import CheckpointError
from precisionwrap.integrations.session import Session

KEY = "precisionwrap"  # of the token, in what stands for each optimizer's state in the file


def folder_of(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise CheckpointError(
            f"{path} is not on a file system. Keep checkpoints in a folder that all ranks see."
        )
    return Path(f"{Path(path).resolve()}.precisionwrap")  # resolved, because last.ckpt may be a link


def token_of(checkpoint: Mapping[str, Any], state: Mapping[str, Any]) -> str | None:
    """Of one optimizer's `state`, if that is in a folder. Before format 3, the file had one token, at its top."""
    return state.get(KEY) if state else checkpoint.get(KEY)


def save_training_state(path: str | os.PathLike[str], session: Session) -> str:
    """Returns the token."""
    token = session.world.from_rank_0(uuid.uuid4().hex)
    session.save({pair: folder_of(path) / token / pair.name for pair in session.pairs()}, extra=token)
    return token


def remove_earlier(path: str | os.PathLike[str], keep: Collection[str | None]) -> None:
    """Remove the state of all but these saves. It is only untidy if that fails."""
    if "://" in str(path) or not folder_of(path).is_dir():
        return
    if not any(keep):
        shutil.rmtree(folder_of(path), ignore_errors=True)
        return
    for earlier in folder_of(path).iterdir():
        if earlier.name not in keep:
            shutil.rmtree(earlier, ignore_errors=True)


def load_training_state(
    path: str | os.PathLike[str], tokens: Mapping[int, str], session: Session, in_file: Collection[str]
) -> None:
    """`tokens` is by optimizer, and `in_file` has the names that Lightning has loaded from the file."""
    opened = {}
    for pair in session.pairs():
        if pair.optimizer is None or pair.optimizer not in tokens:
            continue
        token = tokens[pair.optimizer]
        # Before format 3, the folder held one save, and had no subfolder for it.
        folder = folder_of(path) / token if (folder_of(path) / token).is_dir() else folder_of(path)
        is_there = session.world.from_rank_0((folder / pair.name).is_dir())
        saved = session.open(pair, folder / pair.name) if is_there else None
        if saved is None or saved.extra != token:
            raise CheckpointError(
                f"{folder_of(path)} is missing, or is from another save than {path}, and holds the optimizer's "
                "state. Copy the two together, or load only the weights with load_from_checkpoint."
            )
        opened[pair] = saved
    session.resume(opened, in_file)
