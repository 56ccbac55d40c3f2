"""What an export holds, as plain data that a checkpoint can carry."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from precisionwrap.shards.arrangement import Arrangement

Library = Literal["transformers", "peft", "diffusers", "torch"]


@dataclass
class Layout:
    library: Library  # the one whose files these are; "peft" for any adapter's, diffusers' too
    weights: dict[str, dict[str, Arrangement]]  # by file and key
    texts: dict[str, str]  # by file
    protected: dict[str, list[str]]  # by an export's dtype, the tensors that stay in fp32 all the same
    # Sources that the library works out from the model's tensors, such as the prompt of a prompt encoder.
    computed: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # by file of weights, for its header

    def model_sources(self) -> list[str]:
        """The names of the model's tensors that the export reads."""
        arrangements = [arrangement for file in self.weights.values() for arrangement in file.values()]
        names = dict.fromkeys(name for arrangement in arrangements for name in arrangement.sources())
        return [name for name in names if name not in self.computed]

    def as_plain(self) -> dict[str, Any]:
        """All but `computed`, for JSON."""
        weights = {
            file: {key: dataclasses.asdict(arrangement) for key, arrangement in tensors.items()}
            for file, tensors in self.weights.items()
        }
        return {
            "library": self.library,
            "weights": weights,
            "texts": self.texts,
            "protected": self.protected,
            "metadata": self.metadata,
        }
