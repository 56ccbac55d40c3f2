"""The strategy, and the precision plugin that it brings along."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from precisionwrap.auto import choose_backend
from precisionwrap.errors import PolicyError
from precisionwrap.integrations import requirements
from precisionwrap.integrations.lightning import averaging, checkpoints, checks
from precisionwrap.integrations.lightning.parts import StepOutputs, wrap_parts
from precisionwrap.integrations.session import Session
from precisionwrap.internals import torch_private
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.policy.sources import BackendSource, PolicySource, load_policy, read_backend
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.startup import connect
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.wrapped import WrappedModel

SUPPORTED = ">=2.6,<3"


class _Wrapping:
    """Kept on the LightningModule, which may meet several trainers. A copy of the module has none."""

    def __init__(
        self,
        parts: dict[str, WrappedModel],
        outputs: StepOutputs | None,
        settings: tuple[Policy, BackendConfig],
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
        requirements.require_version("lightning", SUPPORTED, Precision, ["_after_closure"])
        super().__init__(precision_plugin=_PolicyPrecision(self))
        self._policy, self._backend = load_policy(policy), backend
        checks.check_policy(self._policy)
        self._session: Session | None = None  # from `setup` on
        self._loaded_from: Any = None
        self._loaded_names: set[str] = set()
        self._latest_token: str | None = None

    @property
    def _wrapping(self) -> _Wrapping | None:
        return vars(self.lightning_module).get("_precisionwrap_parts")

    @property
    def session(self) -> Session:
        assert self._session is not None, "Lightning has not called setup"
        return self._session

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
        checks.check_clipping(trainer, self._policy)
        world = connect()
        backend = self._chosen_backend(world)
        if fitting:
            checks.check_callbacks(trainer, backend)
        if self._wrapping is None and self._layer_sync:
            self._layer_sync.apply(self.lightning_module)
        if fitting:
            self.setup_optimizers(trainer)
        self._session = Session(self._policy, backend, world, self._current_optimizers)
        if self._wrapping is None:
            self._wrap(self.optimizers if fitting else [])
        else:
            self.session.models = self._wrapping.parts
        if fitting:
            self.optimizers = [self.session.wrap_optimizer(optimizer) for optimizer in self.optimizers]
        self.model_to_device()

    def _current_optimizers(self) -> list[WrappedOptimizer]:
        return self.optimizers

    def _chosen_backend(self, world: Group) -> BackendConfig:
        policy = self._policy
        requirements.require_same_ranks(
            world, self.root_device, self.world_size, "Set devices and num_nodes to match."
        )
        asked = read_backend(self._backend, world.size)
        checks.check_backend(asked)
        if self._wrapping is None:
            return choose_backend(asked, self.lightning_module, policy, world)
        before, backend = self._wrapping.settings
        if policy != before or (asked.name != "auto" and asked != backend):
            raise PolicyError(
                "The module is under another policy or backend already. Build it again, or load it from a checkpoint."
            )
        return backend

    def _wrap(self, optimizers: list[Any]) -> None:
        module, session = self.lightning_module, self.session
        wrap_parts(session, module, optimizers)
        dtype = session.policy.output_dtype if module.automatic_optimization else None
        outputs = None if dtype is None else StepOutputs(module, dtype)
        module._precisionwrap_parts = _Wrapping(session.models, outputs, (session.policy, session.backend))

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
        if self.session.is_sharded:
            checks.require_equal_batches(counts, stage, self.session.world, self.session.backend)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self.session.no_sync()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with ExitStack() as stack:
            for runtime in map(runtime_of, self._wrapping.parts.values() if self._wrapping else ()):
                stack.enter_context(runtime.state_dicts.for_rank_0_only())
            return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {checkpoints.KEY: None}  # it goes into the folder, unless a hook drops this

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        states = [state for state in checkpoint.get("optimizer_states", ()) if checkpoints.KEY in state]
        token = None
        # Hooks often run on rank 0 alone, and its file is the one that is written.
        if self.broadcast(bool(states)):
            token = checkpoints.save_training_state(filepath, self.session)
        for state in states:
            state[checkpoints.KEY] = token
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if self.is_global_zero:
            # A file that is written in the background may still be the earlier one.
            may_be_earlier = isinstance(self.checkpoint_io, AsyncCheckpointIO)
            checkpoints.remove_earlier(filepath, {token, self._latest_token if may_be_earlier else None})
        self._latest_token = token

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
        self._loaded_names = set(checkpoint["state_dict"])
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        tokens = {}
        for index, (optimizer, state) in enumerate(
            zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        ):
            if "param_groups" in state:  # from a run without a policy, or from a script's own hook
                optimizer.load_state_dict(state)
            elif token := checkpoints.token_of(checkpoint, state):
                tokens[index] = token
        checkpoints.load_training_state(self._loaded_from, tokens, self.session, self._loaded_names)


class _PolicyPrecision(Precision):
    """Lightning leaves backward and clipping to its precision plugin."""

    def __init__(self, strategy: PolicyStrategy) -> None:
        super().__init__()
        self._strategy = strategy

    def forward_context(self) -> AbstractContextManager[None]:
        wrapping = self._strategy._wrapping
        return wrapping.outputs.step() if wrapping and wrapping.outputs else nullcontext()

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        with self._strategy.session.scaled_loss(tensor) as scaled:
            model.backward(scaled, *args, **kwargs)

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        # As under Lightning's own mixed precision, on_before_optimizer_step sees unscaled gradients.
        self._strategy.session.unscale()
        super()._after_closure(model, optimizer)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._strategy.session.clip_by_norm(clip_val, _ours(optimizer))

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        self._strategy.session.clip_by_value(clip_val, _ours(optimizer))


def _ours(optimizer: Any) -> WrappedOptimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
