"""The strategy, and the precision plugin that it brings along."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from precisionwrap.base import torch_private
from precisionwrap.base.world import connect
from precisionwrap.errors import PolicyError
from precisionwrap.integrations import handover
from precisionwrap.integrations.lightning import averaging, checkpoints, checks
from precisionwrap.integrations.lightning.parts import Parts, StepOutputs, wrap_parts
from precisionwrap.optim.clip import clip_by_norm, clip_by_value
from precisionwrap.optim.optimizer import WrappedOptimizer, wrap_optimizer
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.policy.sources import BackendSource, PolicySource, load_backend, load_policy
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.wrap import no_sync

SUPPORTED = ">=2.6,<3"


class _Wrapping:
    """Kept on the LightningModule, which may meet several trainers. A copy of the module has none."""

    def __init__(
        self, parts: Parts, outputs: StepOutputs | None, settings: tuple[Policy, BackendConfig]
    ) -> None:
        self.parts, self.outputs, self.settings = parts, outputs, settings

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class PolicyStrategy(DDPStrategy):
    """Trains under a policy, on any backend. Ranks are started as for `strategy="ddp"`.

    The policy decides precision, so the Trainer's `precision` has no effect.
    """

    optimizers: list[Any]

    def __init__(self, policy: PolicySource, backend: BackendSource = "auto") -> None:
        handover.require_version("lightning", SUPPORTED, Precision, ["_after_closure"])
        super().__init__(precision_plugin=_PolicyPrecision(self))
        self._policy, self._backend = load_policy(policy), backend
        checks.check_policy(self._policy)
        self._loaded_from: Any = None

    @property
    def _wrapping(self) -> _Wrapping | None:
        return vars(self.lightning_module).get("_precisionwrap_parts")

    @property
    def _parts(self) -> Parts:
        return {} if self._wrapping is None else self._wrapping.parts

    @property
    def _runtimes(self) -> list[Runtime]:
        return [runtime_of(part) for part in self._parts.values()]

    # Setting up

    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:  # one process needs none, and so also runs in a notebook
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if self.world_size > 1:
            super().setup_distributed()

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        if self.world_size == 1:  # that sampler would shuffle data which the loader does not
            trainer._accelerator_connector.use_distributed_sampler = False
        fitting = trainer.state.fn == TrainerFn.FITTING
        policy = self._policy
        checks.check_clipping(trainer, policy)
        if fitting:
            checks.check_callbacks(trainer, load_backend(self._backend, self.world_size))
        if self._wrapping is None and self._layer_sync:
            self._layer_sync.apply(self.lightning_module)
        if fitting:
            self.setup_optimizers(trainer)
        if self._wrapping is None:
            self._wrap(policy, self.optimizers if fitting else [])
        else:
            self._check_rewrap(policy)
        if fitting:
            models = list(self._parts.values())
            self.optimizers = [wrap_optimizer(optimizer, models) for optimizer in self.optimizers]
        self.model_to_device()

    def _wrap(self, policy: Policy, optimizers: list[Any]) -> None:
        module, world = self.lightning_module, connect()
        handover.require_same_ranks(
            world, self.root_device, self.world_size, "Set devices and num_nodes to match."
        )
        backend = load_backend(self._backend, world.size)
        with handover.following_parameters(module, optimizers):
            parts = wrap_parts(module, policy, backend)
        dtype = policy.output_dtype if module.automatic_optimization else None
        outputs = None if dtype is None else StepOutputs(module, dtype)
        module._precisionwrap_parts = _Wrapping(parts, outputs, (policy, backend))

    def _check_rewrap(self, policy: Policy) -> None:
        assert self._wrapping is not None
        if (policy, load_backend(self._backend, self.world_size)) != self._wrapping.settings:
            raise PolicyError(
                "The module is under another policy or backend already. Build it again, or load it from a checkpoint."
            )

    def model_to_device(self) -> None:
        """Wrapping has moved the weights. This moves the rest, such as metrics."""
        module = self.lightning_module
        _update_properties(module, device=self.root_device)
        for member in module.modules():
            if next(member.parameters(), None) is None:
                member.to(self.root_device)
        buffers = torch_private.buffers_of(module)
        buffers.update({name: b.to(self.root_device) for name, b in buffers.items() if b is not None})

    def teardown(self) -> None:
        """As Lightning's, except that the module stays on its device, where the policy holds it."""
        self.cluster_environment.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Training

    def on_train_start(self) -> None:
        averaging.keep_in_fp32(self.lightning_module.trainer.callbacks, self._policy)
        self._require_equal_batches("training", self.lightning_module.trainer.num_training_batches)

    def on_validation_start(self) -> None:
        self._require_equal_batches("validation", self.lightning_module.trainer.num_val_batches)

    def on_test_start(self) -> None:
        self._require_equal_batches("test", self.lightning_module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        self._require_equal_batches("prediction", self.lightning_module.trainer.num_predict_batches)

    def _require_equal_batches(self, stage: str, counts: object) -> None:
        backend = self._runtimes[0].backend
        if backend.is_sharded:
            checks.require_equal_batches(counts, stage, backend.world, backend.config)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self._parts.values():
                stack.enter_context(no_sync(part))
            yield

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not any(runtime.backend.is_sharded for runtime in self._runtimes):
            return super().lightning_module_state_dict()
        return checkpoints.whole_state(self.lightning_module, self._parts)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}  # it goes into the folder

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if checkpoint.get("optimizer_states"):
            checkpoint[checkpoints.KEY] = checkpoints.save_training_state(
                filepath, self._parts, self.optimizers
            )
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if (
            self.is_global_zero
            and not Path(filepath).is_symlink()
            and checkpoints.folder_of(filepath).is_dir()
        ):
            shutil.rmtree(checkpoints.folder_of(filepath))
        super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loaded_from = checkpoint_path
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._parts:
            checkpoints.load_whole_state(self.lightning_module, self._parts, checkpoint["state_dict"], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoints.KEY in checkpoint:
            token = checkpoint[checkpoints.KEY]
            checkpoints.load_training_state(self._loaded_from, token, self._parts, self.optimizers)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            handover.load_unwrapped_state(optimizer, state, self._runtimes[0])


class _PolicyPrecision(Precision):
    """Lightning leaves backward and clipping to its precision plugin."""

    def __init__(self, strategy: PolicyStrategy) -> None:
        super().__init__()
        self._strategy = strategy

    def forward_context(self) -> AbstractContextManager[None]:
        wrapping = self._strategy._wrapping
        return wrapping.outputs.step() if wrapping and wrapping.outputs else nullcontext()

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        with self._strategy.optimizers[0]._scaled(tensor) as scaled:  # all optimizers share one scale
            model.backward(scaled, *args, **kwargs)

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        # As under Lightning's own mixed precision, on_before_optimizer_step sees unscaled gradients.
        for runtime in self._strategy._runtimes:
            runtime.gradients.unscale()
        super()._after_closure(model, optimizer)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        runtimes = self._strategy._runtimes
        clip_by_norm(runtimes, _ours(optimizer)._held(), clip_val, runtimes[0].policy.clip.norm_type)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        clip_by_value(self._strategy._runtimes, _ours(optimizer)._held(), clip_val)


def _ours(optimizer: Any) -> WrappedOptimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
