"""From a backend's name to its class."""

from precisionwrap.backends.base import Backend
from precisionwrap.backends.single import Single


def backend_class(name: str) -> type[Backend]:
    # Imported here, because FSDP takes most of a second to import.
    from precisionwrap.backends.ddp import Ddp
    from precisionwrap.backends.fsdp1 import Fsdp1
    from precisionwrap.backends.fsdp2 import Fsdp2

    classes: dict[str, type[Backend]] = {"single": Single, "ddp": Ddp, "fsdp1": Fsdp1, "fsdp2": Fsdp2}
    return classes[name]
