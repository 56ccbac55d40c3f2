"""Ships conf/ inside the package, because a top-level `conf` would collide with users' own."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipConf(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # an editable install reads the checkout's folder
            build_data["force_include"]["conf"] = "precisionwrap/conf"
