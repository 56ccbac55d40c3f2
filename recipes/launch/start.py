"""One rank's start: what it checks and opens before it hands a `Job` to the recipe."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from precisionwrap.tools import Group, RankWarning, connect
from recipes.config import Config
from recipes.data.prepare import Data, prepare
from recipes.errors import RecipeError, Stopped, brief
from recipes.job import Job, Recipe
from recipes.launch.peers import ending_together
from recipes.model.loading import describe_model, position_limit
from recipes.model.lora_config import peft_config
from recipes.model.tokenizer import load_tokenizer
from recipes.model.widening import slow_dtypes, widened_products
from recipes.output.folder import RunFolder
from recipes.output.log import Log
from recipes.signals import StopRequests
from recipes.training.optimizers import check_optimizer
from recipes.training.progress import with_saved_length
from recipes.training.reproducible import fixed_environment, product_switches, threads_that_matter


def run_job(recipe: Recipe, config: Config) -> None:
    """Be one rank of a job. What is cheap to check is checked before the recipe loads a model."""
    world = connect(timeout=config.timeout)
    with ExitStack() as stack:
        stack.enter_context(ending_together(world))
        stop = stack.enter_context(StopRequests())
        stack.enter_context(_one_voice(world))
        if config.policy.reproducible:
            stack.enter_context(fixed_environment(world.device))
        folder = RunFolder(config, world)
        with world.together():
            check_optimizer(config.optimizer)
            if config.lora is not None:
                peft_config(config.lora)
            config = with_saved_length(config, folder.starts)
        tokenizer, data = load_data(config, world)
        _require_agreement(world, config, data)
        stack.enter_context(folder.claimed())
        log = stack.enter_context(Log(folder.path, config, world))
        log.say(f"Writing to {folder.path}\n{data.report}")
        stack.enter_context(widened_products(slow_dtypes(world.device)))
        mesh = _hybrid_mesh(config.replicas, world)
        try:
            recipe(Job(config, world, mesh, tokenizer, data, folder, log, stop))
        except torch.OutOfMemoryError as error:
            raise RecipeError(
                f"{brief(error)} Lower batch_size and raise grad_accum, or use activations=recompute "
                "or policy=bf16_sr. If one row is too long for a rank, set backend.context."
            ) from error
    if stop.mine:
        raise Stopped(
            stop.mine, f" when the run had finished. Its model is in {folder.path / 'model'}", finished=True
        )


def load_data(config: Config, world: Group) -> tuple[Any, Data]:
    """The tokenizer, and the job's data in its tokens. Collective."""
    with world.together():
        tokenizer = load_tokenizer(config.model, config.dataset.chat_template)
        limit = position_limit(describe_model(config.model))
    return tokenizer, prepare(config, tokenizer, limit, world)


def _hybrid_mesh(replicas: int, world: Group) -> DeviceMesh | None:
    if replicas == 1:
        return None
    shape = (replicas, world.size // replicas)
    return init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))


def quiet_imports() -> None:
    """transformers imports torchao, which complains of every kernel that this machine lacks."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def _one_voice(world: Group) -> Iterator[None]:
    """Each warning as one line, and from one rank: the others would only repeat it, unless the cause is theirs."""
    import transformers

    transformers.logging.disable_progress_bar()
    if world.rank:
        transformers.logging.set_verbosity_error()
    before = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with warnings.catch_warnings(action="ignore" if world.rank else None):
            if world.rank:
                warnings.simplefilter("default", RankWarning)
            yield
    finally:
        warnings.formatwarning = before


def _require_agreement(world: Group, config: Config, data: Data) -> None:
    """Nodes read their own disks and command lines. A difference would be a hang, or a wrong loss."""
    keys = ("batch_size", "grad_accum", "max_steps", "epochs", "eval_every", "save_every", "optimizer")
    facts = (
        data.identity | {key: getattr(config, key) for key in keys} | {"held-out rows": len(data.held_out)}
    )
    if config.policy.reproducible:
        facts["OMP_NUM_THREADS"] = threads_that_matter(world.device)
        facts |= product_switches(world.device)
    first, *others = world.gather(facts)
    for rank, theirs in enumerate(others, 1):
        if differing := [key for key in first if first[key] != theirs.get(key)]:
            raise RecipeError(
                f"Ranks 0 and {rank} differ in {differing[0]}. Give every node the same command and files."
            )
