"""What a framework needs of this package. Every integration hands its hooks over to a `Session`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from precisionwrap.checkpoint.load import Checkpoint
from precisionwrap.checkpoint.save import save
from precisionwrap.clipping.clip import clip_by_norm, clip_by_value
from precisionwrap.integrations.parameters import following_parameters
from precisionwrap.optim import guards
from precisionwrap.optim.optimizer import WrappedOptimizer, wrap_optimizer
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard
from precisionwrap.wrap import wrap
from precisionwrap.wrapped import WrappedModel


class Pair(NamedTuple):
    """A model, with its part of one optimizer. That is what one checkpoint holds."""

    prefix: str  # the model's, in `Session.models`
    optimizer: int | None  # an index into `Session.optimizers`, or None for the weights alone

    @property
    def name(self) -> str:
        return self.prefix + ("weights" if self.optimizer is None else f"optimizer-{self.optimizer}")


class Session:
    """The models and optimizers that a framework steps together, under one policy and one loss scale.

    The framework keeps its loop, its data and its own files. It leaves to the session the wrapping, backward,
    clipping, and the state that only a resume needs.

    Attributes:
        models: By the prefix that tells each one's tensors from the others'. A lone model's is empty.
    """

    def __init__(
        self,
        policy: Policy,
        backend: BackendConfig,
        world: Group,
        optimizers: Callable[[], Sequence[WrappedOptimizer]],
        mesh: DeviceMesh | None = None,
    ) -> None:
        """`optimizers` is asked each time, since frameworks and their callbacks replace theirs at will."""
        self.policy, self.backend, self.world, self.mesh = policy, backend, world, mesh
        self.models: dict[str, WrappedModel] = {}
        self._optimizers = optimizers

    @property
    def optimizers(self) -> Sequence[WrappedOptimizer]:
        return self._optimizers()

    @property
    def runtimes(self) -> list[Runtime]:
        return [runtime_of(model) for model in self.models.values()]

    @property
    def is_sharded(self) -> bool:
        return any(runtime.backend.is_sharded for runtime in self.runtimes)

    # Wrapping

    def wrap_model(
        self,
        model: nn.Module,
        prefix: str = "",
        *,
        optimizers: Iterable[Optimizer] = (),
        settings: tuple[Policy, BackendConfig] | None = None,
        methods: Iterable[str] = (),
        reference_of: Runtime | None = None,
    ) -> WrappedModel:
        """Collective. Under `clip.max_norm: auto`, clipping is left to the framework's own setting.

        Args:
            optimizers: Any that have been built on the model. They will hold its wrapped parameters.
            settings: The session's policy and backend, with only the patterns that are for this model.
        """
        policy, backend = settings or (self.policy, self.backend)
        with following_parameters(model, optimizers):
            self.models[prefix] = wrap(
                model,
                policy,
                backend,
                mesh=self.mesh,
                methods=methods,
                reference_of=reference_of,
                in_framework=True,
            )
        return self.models[prefix]

    def wrap_optimizer(self, optimizer: Optimizer) -> WrappedOptimizer:
        """It is given all the models, which makes them share one loss scale."""
        return wrap_optimizer(optimizer, list(self.models.values()))

    # Backward

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        optimizers = self.optimizers
        if len(optimizers) == 1:
            optimizers[0].backward(loss, **kwargs)
            return
        # Nothing says which of several is about to step, so update_in_backward leaves the weights to `step()`.
        if kwargs.get("inputs") is not None:
            for runtime in self.runtimes:
                guards.refuse_backward_to_shards(kwargs["inputs"], runtime)
        with self.scaled_loss(loss) as scaled:
            scaled.backward(**kwargs)

    def scaled_loss(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        """For a framework that calls backward itself: it does so inside this, on the tensor that this gives."""
        optimizers = self.optimizers
        return optimizers[-1].scaled_loss(loss) if optimizers else nullcontext(loss)

    @contextmanager
    def no_sync(self, enabled: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            for runtime in self.runtimes:
                stack.enter_context(runtime.gradients.without_sync(enabled))
            yield

    # Between backward and the step

    def unscale(self) -> None:
        """Finish the gradients and take the loss scale out of them, for callbacks to see."""
        for runtime in self.runtimes:
            runtime.gradients.unscale()

    def clip_by_norm(self, max_norm: float, optimizer: WrappedOptimizer | None = None) -> Tensor:
        """Clip one optimizer's gradients, or all. Returns their norm, which is all that `math.inf` asks for."""
        return clip_by_norm(self.runtimes, self._shards_of(optimizer), max_norm, self.policy.clip.norm_type)

    def clip_by_value(self, limit: float, optimizer: WrappedOptimizer | None = None) -> None:
        clip_by_value(self.runtimes, self._shards_of(optimizer), limit)

    def _shards_of(self, optimizer: WrappedOptimizer | None) -> list[Shard]:
        if optimizer is not None:
            return optimizer.held_shards()
        return [shard for runtime in self.runtimes for shard in runtime.gradients.trainable]

    # Saving and loading. The framework's own files hold the weights too, so frozen ones are left out here.

    def meet(self, call: str, way_out: str = "Make that call on every rank.") -> None:
        """Wait until all ranks have come for `call`. Unlike a collective, it can say that one is missing."""
        for runtime in self.runtimes[:1]:
            runtime.backend.meetings.meet(call, way_out)

    def pairs(self) -> list[Pair]:
        """Each optimizer, with each model that it trains."""
        pairs = []
        for index, optimizer in enumerate(self.optimizers):
            held = set(optimizer.held_shards())
            for prefix, model in self.models.items():
                if not held.isdisjoint(runtime_of(model).shards()):
                    pairs.append(Pair(prefix, index))
        return pairs

    def save(
        self, paths: Mapping[Pair, Path], extra: Any, *, averages: bool = True, alone: bool = False
    ) -> None:
        """Write a checkpoint for each pair. A model's `Ema`s go into its first.

        Collective, unless rank 0 calls it `alone`, which it may if nothing is sharded.
        """
        averaged: set[str] = set()
        for pair, path in paths.items():
            runtime = runtime_of(self.models[pair.prefix])
            emas = list(runtime.emas) if averages and pair.prefix not in averaged else []
            save(path, runtime, self._optimizer_of(pair), extra, trainable_only=True, emas=emas, alone=alone)
            averaged.add(pair.prefix)

    def open(self, pair: Pair, path: Path) -> Checkpoint:
        """Check that a checkpoint is whole and fits, and change nothing. Collective."""
        return Checkpoint(path, runtime_of(self.models[pair.prefix]), self._optimizer_of(pair))

    def resume(self, opened: Mapping[Pair, Checkpoint], already_loaded: Collection[str] = ()) -> None:
        """Load what `save` wrote. Collective.

        `already_loaded` has the prefixed names that the framework has loaded from its own files. Where a
        script's hooks have given those other values, they stay.
        """
        averaged: set[str] = set()
        for (prefix, _), checkpoint in opened.items():
            checkpoint.load({name.removeprefix(prefix) for name in already_loaded if name.startswith(prefix)})
            if prefix not in averaged:
                checkpoint.fill_emas()
            averaged.add(prefix)

    def _optimizer_of(self, pair: Pair) -> WrappedOptimizer | None:
        return None if pair.optimizer is None else self.optimizers[pair.optimizer]
