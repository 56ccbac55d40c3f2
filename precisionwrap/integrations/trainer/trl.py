"""What trl's trainers add to Trainer: a reference model, its precomputed scores, and other ways to generate."""

import re
from typing import Any

from precisionwrap.backends.choice import backend_class
from precisionwrap.errors import PolicyError
from precisionwrap.integrations.requirements import require_version
from precisionwrap.integrations.session import Session
from precisionwrap.integrations.trainer import fused_heads
from precisionwrap.integrations.trainer.accelerator import remove_autocast
from precisionwrap.policy import BackendConfig, Policy, as_plain
from precisionwrap.runtime.runtime import is_wrapped, runtime_of
from precisionwrap.wrap import wrap

SUPPORTED = ">=1.20,<2"
_FOLLOW_A_SPLIT = ("SFTTrainer", "DPOTrainer")  # the others sample, or pair up rows, on each rank
_REFERENCE_COLUMN = re.compile(r"ref(erence)?_(\w+_)?logps")


def _is_trls(trainer: Any) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def refuse_unsupported(trainer: Any, policy: Policy, backend: BackendConfig) -> None:
    fused_heads.refuse_unhonoured(trainer, policy)
    if not _is_trls(trainer):
        return
    require_version(
        "trl", SUPPORTED, type(trainer), ["_precompute_ref_logps"] if precomputes(trainer) else []
    )
    trls = next(cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
    if backend.context > 1 and (trls not in _FOLLOW_A_SPLIT or precomputes(trainer)):
        what = "precompute_ref_log_probs" if trls in _FOLLOW_A_SPLIT else trls
        raise PolicyError(
            f"{what} cannot honour backend.context, under which several ranks share one batch. Of trl's trainers, "
            f"{' and '.join(_FOLLOW_A_SPLIT)} can, without precompute_ref_log_probs. Or use context=1."
        )
    if getattr(trainer.args, "use_transformers_continuous_batching", False):
        raise PolicyError(
            "use_transformers_continuous_batching casts the model and runs it outside the policy. Turn it off."
        )
    if getattr(trainer.args, "use_vllm", False) and backend_class(backend.name).is_sharded:
        raise PolicyError(
            f'use_vllm reads whole weights, but {backend.name} holds shards. Pass backend="ddp".'
        )


def wrap_reference(trainer: Any, session: Session) -> None:
    """Its scores are subtracted from the model's, so both must come from the same arithmetic."""
    if getattr(trainer, "ref_model", None) is not None:
        trainer.ref_model = reference = remove_autocast(trainer.ref_model)
        if not is_wrapped(reference):
            wrap(
                reference.requires_grad_(False),
                session.policy,
                session.backend,
                mesh=session.mesh,
                reference_of=runtime_of(trainer.model),
            )


def adapt_fused_heads(trainer: Any) -> None:
    if _is_trls(trainer):
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:
                fused_heads.adapt_trl_kernel(model)


def precomputes(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "precompute_ref_log_probs", False))


def precompute_again(trainer: Any, policy: Policy) -> None:
    """trl computed the reference's scores when it built the trainer, which was before the policy."""
    args = trainer.args
    trainer._precompute_model_hash = (
        f"{trainer._precompute_model_hash} {as_plain(policy)}"  # names trl's cache
    )

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        stale = [column for column in dataset.column_names if _REFERENCE_COLUMN.fullmatch(column)]
        return trainer._precompute_ref_logps(
            dataset.remove_columns(stale), name, args.precompute_ref_batch_size or batch_size
        )

    trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
    if isinstance(trainer.eval_dataset, dict):
        sets = trainer.eval_dataset.items()
        trainer.eval_dataset = {
            name: again(data, name, args.per_device_eval_batch_size) for name, data in sets
        }
    elif trainer.eval_dataset is not None:
        trainer.eval_dataset = again(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)
