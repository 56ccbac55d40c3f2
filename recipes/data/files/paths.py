"""The files that an entry of `dataset.path` stands for: itself, a glob's matches, or a folder's files."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

from precisionwrap.tools import closest
from recipes.data.config import override
from recipes.data.files.arrow import is_saved_dataset
from recipes.errors import RecipeError, Unavailable

# What tools and hubs leave beside data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(([-_.].*)?\.(md|rst)|\.txt|-\w+)?|_SUCCESS|dataset_infos?\.json|~\$.*",
    re.IGNORECASE,
)
_TRAINING_SPLIT = re.compile(r"(^|[\W_])train(ing)?[\W_\d]", re.IGNORECASE)
_OTHER_SPLIT = re.compile(r"(^|[\W_])(test|val|valid|validation|dev|eval)[\W_\d]", re.IGNORECASE)


def find_files(entry: str, held_out: Collection[str] = ()) -> list[str]:
    """In the order of their names. A glob or a folder leaves out the files that are `held_out`."""
    path = Path(entry)
    if path.is_file():
        return [entry]
    if is_saved_dataset(entry):
        raise RecipeError(
            f"{entry}: save_to_disk wrote this folder. Give {override('dataset.name', entry)} in place of "
            "dataset.path, or save it with to_parquet."
        )
    if path.is_dir():
        pattern = os.path.join(glob.escape(entry), "**")
    elif path.exists():
        raise RecipeError(f"{entry}: this is a pipe or a device, which can be read only once. Give a file.")
    elif glob.escape(entry) != entry:
        pattern = entry
    else:
        near = closest(path.name, (other.name for other in path.parent.glob("*")))
        raise Unavailable(f"{entry}: there is no such file.{near} For a hub dataset, use dataset.name.")

    excluded = {Path(file).resolve() for file in held_out}
    files = []
    for file in sorted(map(Path, glob.glob(pattern, recursive=True))):  # glob passes over hidden files
        if not (file.is_dir() or _NOT_DATA.fullmatch(file.name) or file.resolve() in excluded):
            files.append(str(file))
    if not files:
        raise Unavailable(f"{entry}: no file of data is found there. Check the path.")
    if path.is_dir():
        _refuse_several_splits(entry, files)
    return files


def _refuse_several_splits(folder: str, files: list[str]) -> None:
    names = [os.path.relpath(file, folder) for file in files]
    training = [name for name in names if _TRAINING_SPLIT.search(name)]
    others = [name for name in names if _OTHER_SPLIT.search(name) and name not in training]
    if training and others:
        raise RecipeError(
            f"{folder}: this folder holds {training[0]} and {others[0]}, and both would be trained on. "
            "Name the files for training with a glob, or the others as dataset.held_out_path."
        )
