"""The methods of `transformers.Trainer` that a policy overrides."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from precisionwrap.checkpoint.load import Checkpoint
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting.write import export
from precisionwrap.integrations.session import Pair, Session
from precisionwrap.integrations.trainer import folders, trl
from precisionwrap.integrations.trainer.accelerator import remove_autocast
from precisionwrap.integrations.trainer.checks import agreed_max_norm, has_own_loss
from precisionwrap.integrations.trainer.folders import STATE_FOLDER, WEIGHTS_FOLDER
from precisionwrap.runtime.runtime import is_wrapped, runtime_of

_WITH_OPTIMIZER, _WEIGHTS_ALONE = Pair("", 0), Pair("", None)


class PolicyTrainer(Trainer):
    """Every method here overrides one of Trainer's, except those that start with `_policy`."""

    _policy_session: Session
    model: Any
    optimizer: Any

    # Wrapping. It comes late: `train` first turns on activation checkpointing, and may build a new model.

    def _policy_wrap(self, *, for_training: bool = False) -> None:
        if is_wrapped(self.model):
            return
        session = self._policy_session
        agreed_max_norm(session.policy, self.args.max_grad_norm)
        if for_training:
            self.create_optimizer()
        # After a plain run, accelerate's optimizer stands around the real one.
        self.optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        self.model_wrapped = self.model
        remove_autocast(self.model)
        session.wrap_model(self.model, optimizers=[] if self.optimizer is None else [self.optimizer])
        trl.wrap_reference(self, session)
        trl.adapt_fused_heads(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = self._policy_session.world
        with world.together():
            if resume_from_checkpoint and world.rank == 0:
                resume_from_checkpoint = folders.to_resume_from(resume_from_checkpoint, self.args.output_dir)
        return super().train(world.from_rank_0(resume_from_checkpoint), *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._policy_wrap(for_training=True)
        # The user's code may pair the logits with the labels, so under backend.context it must get no slice.
        with runtime_of(self.model).context.whole_head() if has_own_loss(self) else nullcontext():
            return super()._inner_training_loop(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        self._policy_wrap()
        return model

    # Counting. The ranks of a context group share one batch.

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._policy_session.backend.context

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self._policy_session.backend.context

    # Clipping

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        session = self._policy_session
        return session.clip_by_norm(agreed_max_norm(session.policy, self.args.max_grad_norm))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._policy_session.clip_by_norm(math.inf) if grad_norm is None else grad_norm

    # Saving. A checkpoint-N holds the weights as Trainer writes them, and beside them what a resume needs.

    def _policy_is_sharded(self) -> bool:
        return is_wrapped(self.model) and self._policy_session.is_sharded

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self._policy_is_sharded():
            super()._save(output_dir, state_dict)  # whole weights need no other rank
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        export(self.model, folder)
        with self._policy_session.world.together():
            if self.args.should_save:
                processor = self.processing_class
                processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_checkpoint = _internal_call and self.is_in_train and output_dir is not None
        if is_checkpoint:
            with self._policy_session.world.together():
                if self.args.should_save:
                    folders.clear(Path(str(output_dir)))
        if self.args.should_save or not self._policy_is_sharded():
            super().save_model(output_dir, _internal_call)
        else:  # this rank's shards are needed too, and not every version of Trainer would ask for them
            self._save(output_dir)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub()  # which saves once more
        if is_checkpoint and self.args.save_only_model and self.args.load_best_model_at_end:
            self._policy_save(Path(str(output_dir)) / WEIGHTS_FOLDER, _WEIGHTS_ALONE, {})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._policy_save(
            Path(output_dir) / STATE_FOLDER, _WITH_OPTIMIZER, {"scheduler": self.lr_scheduler.state_dict()}
        )

    def _policy_save(self, path: Path, pair: Pair, extra: dict[str, Any]) -> None:
        session = self._policy_session
        session.meet("Trainer's checkpoint")  # rank 0 may have failed to write the weights
        with session.world.together():
            if session.world.rank == 0:
                extra["weights"] = folders.weights_fingerprint(path.parent)
        session.save({pair: path}, extra, averages=pair == _WITH_OPTIMIZER)

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if folders.our_part(Path(resume_from_checkpoint)) is not None:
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
        if (ours := folders.our_part(folder)) is not None:
            pair = _WITH_OPTIMIZER if ours.name == STATE_FOLDER else _WEIGHTS_ALONE
            saved = self._policy_open(ours, pair)
            self._policy_session.resume({pair: saved})
            if pair == _WITH_OPTIMIZER:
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
        if (ours := folders.our_part(best)) is None:
            raise CheckpointError(
                f"The best checkpoint, {best}, was saved without a policy, so it cannot be loaded into "
                "the wrapped model. Training is complete: load that folder with from_pretrained."
            )
        self._policy_open(ours, _WEIGHTS_ALONE).load()

    def _policy_open(self, path: Path, pair: Pair) -> Checkpoint:
        session = self._policy_session
        saved = session.open(pair, path)
        with session.world.together():
            if session.world.rank == 0:
                folders.require_same_weights(path.parent, (saved.extra or {}).get("weights"))
        return saved
