"""`transformers.Trainer` under a policy."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from precisionwrap.auto import choose_backend
from precisionwrap.checkpoint.load import Checkpoint
from precisionwrap.checkpoint.save import save
from precisionwrap.clipping.clip import clip_grad_norm_
from precisionwrap.errors import CheckpointError, PolicyError, warn
from precisionwrap.exporting.write import export
from precisionwrap.integrations import handover, trainer_folders, trl
from precisionwrap.integrations.accelerate import PolicyAccelerator, remove_autocast
from precisionwrap.integrations.trainer_folders import STATE_FOLDER, WEIGHTS_FOLDER
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.policy.sources import BackendSource, PolicySource, load_policy, read_backend
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.startup import connect
from precisionwrap.runtime.runtime import is_wrapped, runtime_of
from precisionwrap.wrap import wrap

SUPPORTED = ">=5.17,<6"
_DEFAULT_MAX_NORM = 1.0  # Trainer's


@dataclass(frozen=True)
class Choice:
    """The arguments of `wrap_trainer`, checked."""

    policy: Policy
    backend: BackendConfig
    mesh: DeviceMesh | None
    world: Group


def put_under_policy(
    trainer: Any, policy: PolicySource, backend: BackendSource, mesh: DeviceMesh | None
) -> None:
    if not isinstance(trainer, Trainer):
        raise PolicyError(
            f"trainer is a {type(trainer).__module__}.{type(trainer).__name__}. Pass a transformers.Trainer. For "
            "Lightning use precisionwrap.integrations.lightning.PolicyStrategy, and for your own loop wrap_model."
        )
    overridden = [name for name in vars(PolicyTrainer) if not name.startswith(("__", "_policy"))]
    handover.require_version("transformers", SUPPORTED, Trainer, overridden)
    _refuse_other_owners(trainer)
    world = connect(mesh)
    with world.together():
        policy, backend = load_policy(policy), read_backend(backend, world.size)
        handover.refuse_reproducible(policy, "wrap_trainer")
        _agreed_max_norm(policy, trainer.args.max_grad_norm)
        way_out = "Give the mesh every rank, and on CPUs set use_cpu=True."
        handover.require_same_ranks(world, trainer.args.device, trainer.accelerator.num_processes, way_out)
    choice = Choice(policy, choose_backend(backend, trainer.model, policy, world, mesh), mesh, world)
    with world.together():
        trl.refuse_unsupported(trainer, choice.policy, choice.backend)

    # PolicyTrainer goes between the user's class and Trainer, so what a subclass overrides still comes first.
    own = type(trainer)
    bases = (PolicyTrainer,) if own is Trainer else (own, PolicyTrainer)
    trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    trainer._policy_choice = choice
    PolicyAccelerator.take_over(trainer)
    if choice.policy.update_in_backward and trainer.args.max_grad_norm and world.rank == 0:
        stand_in = (
            "clip.max_growth stands in for it" if choice.policy.clip.max_growth else "nothing is clipped"
        )
        warn(f"update_in_backward cannot clip to Trainer's default max_grad_norm of 1.0, so {stand_in}.")
    if trl.precomputes(trainer):
        trainer._policy_wrap()
        trl.precompute_again(trainer, choice.policy)


def _refuse_other_owners(trainer: Any) -> None:
    """Anything else that would decide where the weights live, or in which dtype."""
    args = trainer.args
    if isinstance(trainer, PolicyTrainer) or is_wrapped(trainer.model):
        raise PolicyError(
            "The trainer, or its model, is under a policy already. Call wrap_trainer once, on a trainer with a "
            "plain model. To go on with a model from another trainer, call save_model there and load it again."
        )
    parallelism = trainer.accelerator.parallelism_config
    conflicts = {
        "fsdp is set": (args.fsdp or trainer.is_fsdp_enabled, 'Remove it, and pass backend="fsdp2".'),
        "deepspeed is set": (
            args.deepspeed or trainer.is_deepspeed_enabled,
            'Remove it, and pass backend="fsdp2".',
        ),
        "parallelism_config is set": (
            parallelism is not None and parallelism.total_size > 1,
            "Remove it. For hybrid sharding, pass a (replicate, shard) mesh.",
        ),
        "One process drives several devices": (
            args.n_gpu > 1 or trainer.is_model_parallel,
            "Start one process for each with torchrun, and load the model without a device_map.",
        ),
        "Evaluation is set to cast the model": (
            args.bf16_full_eval or args.fp16_full_eval,
            "Remove bf16_full_eval or fp16_full_eval: evaluation runs under the policy too.",
        ),
        "accelerate's mixed_precision is fp8": (
            trainer.accelerator.mixed_precision == "fp8",
            "Turn it off, and use the fp8 policy.",
        ),
        "save_on_each_node is set": (
            args.save_on_each_node,
            "Remove it, and save to a folder that all nodes see.",
        ),
    }
    for cause, (found, way_out) in conflicts.items():
        if found:
            raise PolicyError(f"{cause}, which wrap_trainer cannot honour. {way_out}")


def _agreed_max_norm(policy: Policy, max_grad_norm: float | None) -> float:
    """Trainer's setting holds under `auto`. The policy's own holds if Trainer's is the default, or agrees."""
    theirs = max_grad_norm if max_grad_norm and max_grad_norm > 0 else math.inf
    if policy.clip.max_norm == "auto":
        return theirs
    if theirs in (_DEFAULT_MAX_NORM, policy.clip.limit):
        return policy.clip.limit
    if policy.update_in_backward:
        raise PolicyError(
            f"max_grad_norm is {max_grad_norm}, but update_in_backward changes weights before that norm is known. "
            "Set max_grad_norm=0: the policy's clip.max_growth bounds each tensor instead."
        )
    raise PolicyError(
        f"max_grad_norm is {max_grad_norm}, but the policy's clip.max_norm is {policy.clip.max_norm}. "
        "Set only one of them: with `max_norm: auto`, Trainer's holds."
    )


class PolicyTrainer(Trainer):
    """Every method here overrides one of Trainer's, except those that start with `_policy`."""

    _policy_choice: Choice
    model: Any
    optimizer: Any

    # Wrapping. It comes late: `train` first turns on activation checkpointing, and may build a new model.

    def _policy_wrap(self, *, for_training: bool = False) -> None:
        if is_wrapped(self.model):
            return
        choice = self._policy_choice
        policy = choice.policy
        _agreed_max_norm(policy, self.args.max_grad_norm)
        if for_training:
            self.create_optimizer()
        self.optimizer = getattr(
            self.optimizer, "optimizer", self.optimizer
        )  # accelerate's, after a plain run
        model = self.model_wrapped = self.model
        remove_autocast(model)
        with handover.following_parameters(model, [] if self.optimizer is None else [self.optimizer]):
            wrap(model, policy, choice.backend, mesh=choice.mesh, framework_clips=True)
        trl.wrap_reference(self, policy, choice.backend, choice.mesh)
        trl.honour_fp32_heads(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = self._policy_choice.world
        with world.together():
            if resume_from_checkpoint and world.rank == 0:
                resume_from_checkpoint = trainer_folders.to_resume_from(
                    resume_from_checkpoint, self.args.output_dir
                )
        return super().train(world.from_rank_0(resume_from_checkpoint), *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._policy_wrap(for_training=True)
        return super()._inner_training_loop(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        self._policy_wrap()
        return model

    # Clipping

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return clip_grad_norm_(
            self.model, _agreed_max_norm(self._policy_choice.policy, self.args.max_grad_norm)
        )

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return clip_grad_norm_(self.model, math.inf) if grad_norm is None else grad_norm

    # Saving. A checkpoint-N holds the weights as Trainer writes them, and beside them what a resume needs.

    def _policy_is_sharded(self) -> bool:
        return is_wrapped(self.model) and runtime_of(self.model).backend.is_sharded

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self._policy_is_sharded():
            super()._save(output_dir, state_dict)  # whole weights need no other rank
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        export(self.model, folder)
        with self._policy_choice.world.together():
            if self.args.should_save:
                processor = self.processing_class
                processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_checkpoint = _internal_call and self.is_in_train and output_dir is not None
        if is_checkpoint:
            with self._policy_choice.world.together():
                if self.args.should_save:
                    trainer_folders.clear(Path(str(output_dir)))
        if self.args.should_save or not self._policy_is_sharded():
            super().save_model(output_dir, _internal_call)
        else:  # this rank's shards are needed too, and not every version of Trainer would ask for them
            self._save(output_dir)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub()  # which saves once more
        if is_checkpoint and self.args.save_only_model and self.args.load_best_model_at_end:
            self._policy_save(Path(str(output_dir)) / WEIGHTS_FOLDER, None, {})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._policy_save(
            Path(output_dir) / STATE_FOLDER, self.optimizer, {"scheduler": self.lr_scheduler.state_dict()}
        )

    def _policy_save(self, path: Path, optimizer: Any, extra: dict[str, Any]) -> None:
        runtime = runtime_of(self.model)
        runtime.backend.meetings.meet("Trainer's checkpoint")  # rank 0 may have failed to write the weights
        with runtime.ranks.all.together():
            if runtime.ranks.all.rank == 0:
                extra["weights"] = trainer_folders.weights_fingerprint(path.parent)
        save(
            path, runtime, optimizer, extra, trainable_only=True, emas=list(runtime.emas) if optimizer else ()
        )

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if trainer_folders.our_part(Path(resume_from_checkpoint)) is not None:
            return  # the weights come with the optimizer's state, once the model is wrapped
        if is_wrapped(self.model):
            raise CheckpointError(
                f"{resume_from_checkpoint} has no {STATE_FOLDER} folder, so it can be loaded only before the model "
                "is wrapped. Resume with a new trainer, and do not evaluate first."
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        if (ours := trainer_folders.our_part(folder)) is not None:
            has_optimizer = ours.name == STATE_FOLDER
            saved = self._policy_load(ours, self.optimizer if has_optimizer else None)
            saved.fill_emas()
            if has_optimizer:
                self.lr_scheduler.load_state_dict(saved.extra["scheduler"])
        elif (folder / OPTIMIZER_NAME).exists():  # from a run without a policy
            self.optimizer.load_state_dict(
                torch.load(folder / OPTIMIZER_NAME, map_location="cpu", weights_only=True)
            )
            self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
        elif any(
            folder.glob("rng_state*.pth")
        ):  # save_only_model writes none, and resumes with a new optimizer
            raise CheckpointError(
                f"{folder} has lost its {STATE_FOLDER} folder, which holds the optimizer's state. Copy the whole "
                "checkpoint, or load only its weights with from_pretrained."
            )

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The policy's loss scale is part of the optimizer's state."""

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if (ours := trainer_folders.our_part(best)) is None:
            raise CheckpointError(
                f"The best checkpoint, {best}, was saved without a policy, so it cannot be loaded into "
                "the wrapped model. Training is complete: load that folder with from_pretrained."
            )
        self._policy_load(ours, None)

    def _policy_load(self, path: Path, optimizer: Any) -> Checkpoint:
        runtime = runtime_of(self.model)
        saved = Checkpoint(path, runtime, optimizer)
        with runtime.ranks.all.together():
            if runtime.ranks.all.rank == 0:
                trainer_folders.require_same_weights(path.parent, (saved.extra or {}).get("weights"))
        saved.load()
        return saved
