"""Trainer's `checkpoint-N` folders: whether one is whole, and whether our part of it belongs to its weights.

Trainer writes over an earlier folder of the same name file by file. So what it finds there may come from another
run, or from a save that was cut short.
"""

import json
import re
import struct
import zlib
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from precisionwrap.checkpoint import folder
from precisionwrap.errors import CheckpointError

STATE_FOLDER = "precisionwrap"  # in place of optimizer.pt
WEIGHTS_FOLDER = "precisionwrap-weights"  # under save_only_model, if the best model is to be loaded again
_SAMPLE_BYTES = 4096


def clear(checkpoint: Path) -> None:
    """Remove what an earlier save has left of its training state. The file that is written last goes first."""
    for name in (TRAINER_STATE_NAME, OPTIMIZER_NAME, SCHEDULER_NAME):
        (checkpoint / name).unlink(missing_ok=True)
    for file in checkpoint.glob("rng_state*.pth"):
        file.unlink()
    for name in (STATE_FOLDER, WEIGHTS_FOLDER):
        folder.remove(checkpoint / name)


def our_part(checkpoint: Path) -> Path | None:
    parts = (checkpoint / name for name in (STATE_FOLDER, WEIGHTS_FOLDER))
    return next((part for part in parts if (part / folder.MANIFEST).exists()), None)


def weights_fingerprint(checkpoint: Path) -> dict[str, int]:
    """For each file of weights, a checksum of the middle of each tensor. Reading all would double a save's work."""
    checksums = {}
    for file in sorted(checkpoint.rglob("*.safetensors")):
        with file.open("rb") as stream:
            (size,) = struct.unpack("<Q", stream.read(8))
            entries = json.loads(stream.read(size))
            checksum = 0
            for name in sorted(entries.keys() - {"__metadata__"}):
                start, stop = entries[name]["data_offsets"]
                count = min(_SAMPLE_BYTES, stop - start)
                stream.seek(8 + size + (start + stop - count) // 2)
                checksum = zlib.crc32(stream.read(count), checksum)
        checksums[file.relative_to(checkpoint).as_posix()] = checksum
    return checksums


def require_same_weights(checkpoint: Path, saved: dict[str, int] | None) -> None:
    """`saved` is the fingerprint that our part was written with. Before format 3 there was none."""
    now = weights_fingerprint(checkpoint) if saved else {}
    if any(now.get(name, checksum) != checksum for name, checksum in (saved or {}).items()):
        raise CheckpointError(
            f"The weights in {checkpoint} are not those that {our_part(checkpoint)} was saved with: they have been "
            "edited, or another run has written over them. To go on from those weights, delete that folder."
        )


def to_resume_from(asked: str | bool, output_dir: str) -> str | bool:
    """`True` stands for the newest checkpoint that is whole. One that is named must be whole."""
    run = Path(output_dir) if asked is True else Path(str(asked)).parent
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    whole = sorted(filter(_is_whole, found), key=lambda path: int(path.name.removeprefix("checkpoint-")))
    if asked is True and (whole or not found):
        return str(whole[-1]) if whole else True  # with none at all, Trainer has its own error
    if asked is not True and (Path(str(asked)) not in found or _is_whole(Path(str(asked)))):
        return asked
    way_out = f"Resume from {whole[-1]}." if whole else "There is no earlier one, so start afresh."
    raise CheckpointError(
        f"{max(found) if asked is True else asked} is from a save that was cut short. {way_out}"
    )


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True
