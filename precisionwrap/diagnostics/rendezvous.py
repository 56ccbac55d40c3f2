"""What the doctor and the processes that it watches share: a few settings, and a folder of logs and flags."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

_VARIABLE = "PRECISIONWRAP_DOCTOR"
# How long a rank waits for the others, which may have crashed or may not share its disk.
PATIENCE = 60.0
# How many more steps a script may take, unwatched, while one of its optimizers has yet to step.
OVERTIME = 100


@dataclass(frozen=True)
class Watch:
    folder: str
    steps: int
    deterministic: bool

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Watch":
        return cls(**json.loads(os.environ[_VARIABLE]))

    def flag(self, rank: int, event: str) -> Path:
        """Ranks meet through files, since a collective of ours could pair with one of the script's."""
        return Path(self.folder, f"rank{rank}-{event}")


def wait_for(flags: Iterable[Path], patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    for flag in flags:
        while not flag.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
