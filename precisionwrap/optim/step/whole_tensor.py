"""Stepping an optimizer that needs whole tensors, such as Muon. Each tensor's work is done on one rank.

Weights and moments stay sharded between steps. In each round, ranks send their shards of a few tensors to
those tensors' workers, which step them whole and send the results back.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.internals.nested import map_tensors, tensors_in
from precisionwrap.optim.state.layout import ParamGroup, State, is_device_tensor
from precisionwrap.optim.step import exchange
from precisionwrap.optim.step.exchange import Place, Placement
from precisionwrap.optim.step.stand_ins import Span, StandIns
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard

# The elements that one worker takes in a round, unless a single tensor has more.
CPU_ROUND, ACCELERATOR_ROUND = 1 << 22, 1 << 26

Round = dict[Shard, Place]  # the worker of each tensor


class Form(NamedTuple):
    """What a rank must know of a tensor's state to receive it."""

    moments: dict[str, torch.dtype]
    rest: State  # with meta tensors in place of those on the device


class WholeTensorStepper(Stepper):
    """For an optimizer whose update depends on each whole tensor. Its updates are collective."""

    def __init__(
        self,
        optimizer: Optimizer,
        models: ModelSet,
        groups: Mapping[Shard, ParamGroup],
        placements: Sequence[Placement],
    ) -> None:
        super().__init__(optimizer, models, groups)
        self._placements = placements

    def _update(self, batch: Batch, count: int) -> None:
        stand_ins = StandIns(self, batch, count)
        for placement in self._placements:
            for workers in schedule(
                [shard for shard in batch.factors if shard in placement.ranges], placement
            ):
                _take_round(stand_ins, workers, placement, type(self.optimizer).__name__)


def schedule(shards: Sequence[Shard], placement: Placement) -> list[Round]:
    """Give each tensor, largest first, to the least busy of its holders.

    Only a holder can tell whether a tensor has a gradient: an empty flat piece never has one.
    """
    limit = CPU_ROUND if placement.world.device.type == "cpu" else ACCELERATOR_ROUND
    rounds: defaultdict[int, Round] = defaultdict(dict)
    # For each worker: its elements in all, its latest round, and its elements in that round.
    total: Counter[Place] = Counter()
    latest: Counter[Place] = Counter()
    filled: Counter[Place] = Counter()
    for shard in sorted(shards, key=lambda shard: (-shard.plan.numel, shard.name)):
        if not (size := shard.plan.numel):
            continue
        worker = min(placement.holders(shard), key=total.__getitem__)
        if filled[worker] and filled[worker] + size > limit:
            latest[worker], filled[worker] = latest[worker] + 1, 0
        total[worker] += size
        filled[worker] += size
        rounds[latest[worker]][shard] = worker
    return [rounds[index] for index in sorted(rounds)]


def _take_round(stand_ins: StandIns, workers: Round, placement: Placement, optimizer_name: str) -> None:
    local = {shard: _local_span(stand_ins, shard) for shard in workers}
    forms = {shard: _form_of(span) for shard, span in local.items()}
    # State that is new, or on the host, has to be described to the other ranks. They agree on whether any is,
    # since all hold state of the same form.
    is_new = any(not (span.moments or span.rest) for span in local.values())
    device = placement.world.device
    on_host = not all(_travels(value, device) for span in local.values() for value in span.rest.values())

    mine = _collect(local, workers, placement)
    with placement.world.together() if is_new else nullcontext():
        for shard, span in mine.items():
            if shard.param.grad is not None:
                stand_ins.step([span])

    described = {shard.name: _form_of(span) for shard, span in mine.items()}
    if is_new or on_host or placement.world.size == 1:
        described = {
            name: form for theirs in placement.world.gather(described) for name, form in theirs.items()
        }
        forms = {shard: described[shard.name] for shard in workers}
    else:
        for shard in mine:
            _require_same(optimizer_name, shard, forms[shard], described[shard.name])

    for shard, form in forms.items():
        _make_room(stand_ins, local[shard], form, mine.get(shard))
    _distribute(local, mine, workers, placement)


def _local_span(stand_ins: StandIns, shard: Shard) -> Span:
    weight, grad = shard.local, shard.grad
    if grad is None:  # the worker will not use it, but a rank with an empty piece cannot know that
        grad = weight
    moments, rest = stand_ins.stored_state(shard)
    return Span(shard, shard.start, weight, shard.hidden, grad, moments, rest, tuple(shard.shape))


def _collect(local: dict[Shard, Span], workers: Round, placement: Placement) -> dict[Shard, Span]:
    """The whole of each tensor that this rank works on."""
    ours = {shard: worker for shard, worker in workers.items() if worker.replica == placement.here.replica}
    if placement.sharers.size == 1 or not ours:
        return {shard: local[shard] for shard in ours}
    mine = {shard: _empty_whole(local[shard]) for shard, worker in ours.items() if worker == placement.here}
    send: list[list[Tensor]] = [[] for _ in range(placement.sharers.size)]
    receive: list[list[Tensor]] = [[] for _ in range(placement.sharers.size)]
    for shard, worker in ours.items():
        send[worker.shard] += [local[shard].grad, *_sharded(local[shard])]
    for shard, whole in mine.items():
        for rank, there in enumerate(placement.ranges[shard]):
            receive[rank] += [tensor[there] for tensor in (whole.grad, *_sharded(whole))]
    exchange.all_to_all(send, receive, placement.sharers)
    return mine


def _distribute(
    local: dict[Shard, Span], mine: dict[Shard, Span], workers: Round, placement: Placement
) -> None:
    """Send the results to the ranks that share a copy with the worker, and from those to the other copies."""
    ours = {shard: worker for shard, worker in workers.items() if worker.replica == placement.here.replica}
    if placement.sharers.size > 1 and ours:
        send: list[list[Tensor]] = [[] for _ in range(placement.sharers.size)]
        receive: list[list[Tensor]] = [[] for _ in range(placement.sharers.size)]
        for shard, whole in mine.items():
            for rank, there in enumerate(placement.ranges[shard]):
                send[rank] += [*(tensor[there] for tensor in _sharded(whole)), *_unsharded(whole)]
        for shard, worker in ours.items():
            receive[worker.shard] += [*_sharded(local[shard]), *_unsharded(local[shard])]
        exchange.all_to_all(send, receive, placement.sharers)
    if placement.replicas.size > 1:
        results: defaultdict[int, list[Tensor]] = defaultdict(list)
        for shard, worker in workers.items():
            results[worker.replica] += [*_sharded(local[shard]), *_unsharded(local[shard])]
        for replica, tensors in results.items():
            placement.replicas.broadcast_all(tensors, replica)


def _sharded(span: Span) -> list[Tensor]:
    """What an update changes, of the tensors with a value for each element."""
    hidden = [] if span.hidden is None else [span.hidden]
    return [span.weight, *hidden, *(span.moments[key] for key in sorted(span.moments))]


def _unsharded(span: Span) -> list[Tensor]:
    tensors = tensors_in([span.rest[key] for key in sorted(span.rest)])
    return [tensor for tensor in tensors if _travels(tensor, span.weight.device)]


def _travels(value: Any, device: torch.device) -> bool:
    """Whether it is sent with the weights. Otherwise its value is a part of the form."""
    return is_device_tensor(value) and value.device == device


def _empty_whole(span: Span) -> Span:
    def whole(tensor: Tensor) -> Tensor:
        return tensor.new_empty(span.shard.plan.numel)

    hidden = None if span.hidden is None else whole(span.hidden)
    moments = {key: whole(moment) for key, moment in span.moments.items()}
    return Span(span.shard, 0, whole(span.weight), hidden, whole(span.grad), moments, span.rest, span.shape)


def _form_of(span: Span) -> Form:
    device = span.weight.device
    rest = map_tensors(lambda t: torch.empty_like(t, device="meta") if _travels(t, device) else t, span.rest)
    return Form({key: moment.dtype for key, moment in span.moments.items()}, rest)


def _make_room(stand_ins: StandIns, span: Span, form: Form, whole: Span | None) -> None:
    """Give this rank's state the form that the worker's now has. `whole` is the result, on the worker."""
    shard, device = span.shard, span.weight.device
    moments = {key: stand_ins.stored_moment(shard, key, dtype) for key, dtype in form.moments.items()}
    if whole is span:  # it was updated where it is stored, but for the moments that are new
        for key, moment in moments.items():
            if moment.data_ptr() != span.moments[key].data_ptr():
                moment.copy_(span.moments[key])
    else:
        span.rest = map_tensors(lambda t: t.new_empty(t.shape, device=device) if t.is_meta else t, form.rest)
    span.moments = moments
    stand_ins.store_rest(span)


def _require_same(optimizer_name: str, shard: Shard, old: Form, new: Form) -> None:
    def outline(form: Form) -> object:
        return form.moments, {key: repr(value) for key, value in form.rest.items()}

    if outline(old) != outline(new):
        raise PolicyError(
            f"{optimizer_name} changed the keys or shapes of its state for {shard.name} after the "
            'first step, which the other ranks cannot know. Have it count its steps in state["step"]: '
            "ranks then compare their state in every step."
        )
