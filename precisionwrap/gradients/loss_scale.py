"""The loss scale. None, a fixed one and a dynamic one are all this class, so that no caller asks which."""

from precisionwrap.policy import DynamicScale


class LossScaler:
    def __init__(self, setting: float | DynamicScale | None) -> None:
        self._dynamic = setting if isinstance(setting, DynamicScale) else None
        self.scale = setting.init if isinstance(setting, DynamicScale) else setting or 1.0
        self.latest = self.scale  # of the latest backward
        self._good_in_a_row = 0

    def take(self) -> float:
        """The scale for a backward that is about to run."""
        self.latest = self.scale
        return self.scale

    def update(self, skipped: bool) -> None:
        if self._dynamic is None:
            return
        self._good_in_a_row = 0 if skipped else self._good_in_a_row + 1
        if skipped:
            self.scale = min(self.scale, self.latest / 2)  # two optimizers that share an overflow halve once
        elif self._good_in_a_row >= self._dynamic.growth_interval:
            self.scale, self._good_in_a_row = self.scale * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "good_in_a_row": self._good_in_a_row} if self._dynamic else {}

    def load_state_dict(self, state: dict[str, float]) -> None:
        if self._dynamic and state:
            self.scale, self._good_in_a_row = state["scale"], int(state["good_in_a_row"])
            self.latest = self.scale
