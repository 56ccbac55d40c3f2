"""Import this module to give your own Hydra app a `policy` group with every preset."""

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from precisionwrap.policy.sources import preset_names, preset_path

for _name in preset_names():
    ConfigStore.instance().store(
        _name, OmegaConf.load(preset_path(_name)), "policy", provider="precisionwrap"
    )
