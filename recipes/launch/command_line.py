"""The command line. Hydra composes each job's config here, and OmegaConf goes no further."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from precisionwrap.tools import CONF, closest
from recipes.config import Config, parse
from recipes.errors import MISTAKES, RecipeError, Stopped, brief
from recipes.job import Recipe
from recipes.launch.dry_run import dry_run
from recipes.launch.ranks import start_ranks
from recipes.launch.start import quiet_imports, run_job
from recipes.output.log import on_terminal


def launch(recipe: Recipe, config_name: str) -> None:
    """Run the job that `sys.argv` describes, or each job of a sweep."""

    @hydra.main(str(CONF), config_name, version_base="1.3")
    def start(composed: DictConfig) -> None:
        config = _settle(composed)
        if (config.lora is None) == (config_name == "lora_finetune"):
            other = "full_finetune" if config.lora is None else "lora_finetune"
            raise RecipeError(f"This config is for the other recipe. Run it with recipes.{other}.")
        if config.dry_run:
            print(dry_run(config))
        else:
            _run(recipe, config)

    quiet_imports()
    arguments, sys.argv = sys.argv, list(map(_without_plus, sys.argv))
    try:
        with _short_errors():
            start()
    finally:
        sys.argv = arguments


def _run(recipe: Recipe, config: Config) -> None:
    is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    try:
        if config.nproc == 1 or "WORLD_SIZE" in os.environ:
            run_job(recipe, config)
        else:
            start_ranks(recipe, config)
    except Stopped as stop:
        # A signal that came too late to stop this job must still stop a sweep.
        if not stop.finished or is_sweep:
            raise
    except Exception as error:
        # Hydra would keep the error to itself, and start this rank's next job while the others are in this one.
        if is_sweep and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            sys.exit(str(error) if isinstance(error, MISTAKES) else traceback.format_exc())
        raise


def _without_plus(argument: str) -> str:
    """No layout of files lets Hydra take both `+policy=x` and `policy=x`, so a group's plus is dropped."""
    added = re.match(r"\++(\w+)=", argument)
    return argument.lstrip("+") if added and (CONF / added[1]).is_dir() else argument


def _settle(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    written: Any = OmegaConf.to_container(composed)
    if values["resume"] is True and "${now:" in str(written["output_dir"]):
        raise RecipeError("resume=true looks in output_dir, which is new each time. Give output_dir=FOLDER.")
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        values["output_dir"] = HydraConfig.get().runtime.output_dir
    if "WORLD_SIZE" in os.environ:
        ranks = os.environ["WORLD_SIZE"]
        if str(values["nproc"]) not in ("1", ranks, os.environ.get("LOCAL_WORLD_SIZE")):
            raise RecipeError(
                f"nproc is {values['nproc']}, but the launcher started {ranks}. Leave nproc out."
            )
        values["nproc"] = int(ranks)
    return parse(values)


@contextmanager
def _short_errors() -> Iterator[None]:
    """End with one message. Hydra's own variable, HYDRA_FULL_ERROR=1, brings the traceback back."""
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        yield
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints each error itself, and exits
    try:
        yield
    except Stopped as stop:
        with on_terminal():
            print(stop, file=sys.stderr)
        sys.exit(stop.code)
    except KeyboardInterrupt:
        sys.exit(130)
    except MISTAKES as error:
        sys.exit(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(_explain(error))
    finally:
        del os.environ["HYDRA_FULL_ERROR"]


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group} is {name!r}.{closest(name, error.options)} Use one of {', '.join(error.options)}."
    cause = error.__cause__
    if isinstance(cause, OmegaConfBaseException) and isinstance(cause.parent_node, DictConfig):
        known = [str(key) for key in cause.parent_node if key not in ("hydra", "_target_")]
        if cause.key not in known:
            way_out = f"The keys there are {', '.join(known)}."
            if str(cause.full_key).startswith(("model.config.", "optimizer.", "logger.", "lora.")):
                way_out = f"To pass on a new option, write +{cause.full_key}=VALUE."
            return f"There is no key {cause.full_key}.{closest(cause.key, known)} {way_out}"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {brief(error)}"
    return f"{brief(error)} Write key=value, and quote a value that holds = or a comma: \"key='a=b'\"."
