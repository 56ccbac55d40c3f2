"""What a rank has before it has a model: its peers, its data, the output folder and the log."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.tools import Group
from recipes.config import Config
from recipes.data.prepare import Data
from recipes.output.folder import RunFolder
from recipes.output.log import Log
from recipes.signals import StopRequests


@dataclass(frozen=True)
class Job:
    """What a recipe is given. `world` is all the ranks, and `mesh` is set under hybrid sharding."""

    config: Config
    world: Group
    mesh: DeviceMesh | None
    tokenizer: Any
    data: Data
    folder: RunFolder
    log: Log
    stop: StopRequests


Recipe = Callable[[Job], None]
