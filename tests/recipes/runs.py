"""Running recipes through their command line: in this process, or on a group of real ranks."""

import contextlib
import importlib
import io
import json
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import hydra
import torch
import torch.distributed as dist
from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf
from safetensors.torch import load_file

from precisionwrap.tools import CONF, Group
from recipes.config import parse
from recipes.launch.start import load_data

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Run:
    folder: Path
    output: str
    error: str | int | None

    def column(self, key):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line).get(key) for line in lines]

    @property
    def summary(self):
        assert self.error is None, self.error
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def weights(self):
        assert self.error is None, self.error
        (file,) = (self.folder / "model").glob("*.safetensors")
        return load_file(file)

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())


def run(folder, arguments, recipe="full_finetune"):
    """`output` has the warnings too. `error` is what the process would exit with."""
    main = importlib.import_module(f"recipes.{recipe}").main
    argv = [recipe, *([f"output_dir={folder}"] if folder else []), *arguments.split()]
    output, error = io.StringIO(), None
    # Hydra composes the config a second time only to read hydra.mode, which is much of a short run.
    no_mode = mock.patch.object(Hydra, "get_mode", return_value=None)
    with (
        contextlib.nullcontext() if "hydra" in arguments else no_mode,
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(output),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        try:
            main()
        except SystemExit as ending:
            error = ending.code
    return Run(folder, "\n".join([output.getvalue(), *(str(warning.message) for warning in caught)]), error)


def prepared(arguments, world=None):
    """The tokenizer and the data that a job on the tiny model would have."""
    overrides = ["model=tiny", "output_dir=out", "dataset.cache_dir=tokens", *arguments.split()]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = parse(OmegaConf.to_container(hydra.compose("full_finetune", overrides)))
    return load_data(config, world or Group(torch.device("cpu")))


def decoded(tokenizer, rows):
    """Each sequence of the rows, as text."""
    return [tokenizer.decode(tokens.ids) for row in rows for tokens in row]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)


def run_all(root, jobs):
    """On each of a group's ranks: every one of `jobs`, by name. RANK in its arguments is the rank's number."""
    runs = {}
    # Compiled code takes longer to make than all these runs together, and has tests of its own.
    with (
        mock.patch.dict(os.environ, WORLD_SIZE=str(dist.get_world_size())),
        torch.compiler.set_stance("force_eager"),
    ):
        for name, arguments in jobs.items():
            recipe = "lora_finetune" if name.startswith("lora") else "full_finetune"
            runs[name] = run(root / name, arguments.replace("RANK", str(dist.get_rank())), recipe)
    return runs
