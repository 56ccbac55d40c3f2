"""Stepping any optimizer on copies of the weights, and rounding the results back.

Under an update rule the copies are fp32, so the optimizer's own code computes the whole update in fp32.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.codegen import fusion
from precisionwrap.codegen.fusion import Job
from precisionwrap.errors import PolicyError
from precisionwrap.internals.nested import map_tensors
from precisionwrap.numerics import kernels
from precisionwrap.optim.state import layout
from precisionwrap.optim.state.layout import ParamGroup, State
from precisionwrap.optim.step import partial_step
from precisionwrap.policy import Policy, has_update_rule
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision


@dataclass(frozen=True)
class Task:
    """One optimizer's update of some shards."""

    optimizer: Optimizer
    policy: Policy
    groups: Mapping[Shard, ParamGroup]
    factors: Mapping[Shard, float]
    gates: Mapping[Shard, Tensor]
    norms: Mapping[Shard, Tensor]  # of each gradient as the update reads it, if the policy measures them
    count: int  # of the models' updates, this one included. It keys the rounding noise.


@dataclass
class Piece:
    """A range of one tensor, in flat tensors of the dtypes that it is stored in."""

    shard: Shard
    start: int  # in the flattened whole
    weight: Tensor
    hidden: Tensor | None
    grad: Tensor
    moments: dict[str, Tensor]
    rest: State
    shape: tuple[int, ...]  # of the stand-in
    offset: int = 0  # where the range lies in the stand-in. Around it are zeros.


def stored_moments(task: Task, shard: Shard) -> tuple[dict[str, Tensor], State]:
    """Flat views of this rank's moments, and the rest of the state."""
    own = task.optimizer.state.get(shard.param, {})
    moments, rest = layout.split(own, shard)
    for key, moment in moments.items():
        # One that the constructor made, or that was loaded, may not be in the policy's dtype yet.
        if moment.dtype != (dtype := _stored_dtype(task, shard, key, moment)):
            moments[key] = own[key] = moment.to(dtype)
    return {key: shard.flat(moment) for key, moment in moments.items()}, rest


def moment_of(task: Task, shard: Shard, key: str, dtype: torch.dtype) -> Tensor:
    """A flat view of this rank's moment, which is made if there is none yet."""
    own = task.optimizer.state[shard.param]
    if not layout.is_moment(key, own.get(key), shard.param):
        own[key] = torch.empty_like(shard.param, dtype=dtype)
    return shard.flat(own[key])


def keep_rest(task: Task, piece: Piece) -> None:
    """Store the rest of an updated piece's state, and drop whatever the optimizer has dropped."""
    if not (piece.moments or piece.rest):
        task.optimizer.state.pop(piece.shard.param, None)
        return
    own = task.optimizer.state[piece.shard.param]
    for key in own.keys() - piece.moments.keys() - piece.rest.keys():
        del own[key]
    own.update(layout.as_stored(piece.rest, piece.shard))


def step(task: Task, pieces: Sequence[Piece]) -> None:
    """Update each piece's weight and moments in place. It gets a new `rest`, and any moments that it lacked."""
    stand_ins = [_stand_in(task, piece) for piece in pieces]
    states = {stand_in: _state_for(task, piece) for stand_in, piece in zip(stand_ins, pieces, strict=True)}
    members = [
        (stand_in, task.groups[piece.shard]) for stand_in, piece in zip(stand_ins, pieces, strict=True)
    ]
    partial_step.step(task.optimizer, members, states)

    weights: list[Job] = []
    moments: list[Job] = []
    for stand_in, piece in zip(stand_ins, pieces, strict=True):
        stand_in.grad = None
        weights += _write(task, piece, "", stand_in.detach(), piece.weight, piece.hidden)
        rest = {}
        for key, value in states[stand_in].items():
            if not layout.is_moment(key, value, stand_in):
                rest[key] = _gated(task, piece, map_tensors(Tensor.contiguous, value), piece.rest.get(key))
                continue
            if key not in piece.moments:
                _refuse_subclass(task, key, value)
                dtype = _stored_dtype(task, piece.shard, key, value)
                piece.moments[key] = piece.weight.new_zeros(len(piece.weight), dtype=dtype)
            moments += _write(task, piece, key, value, piece.moments[key])
        piece.moments = {key: moment for key, moment in piece.moments.items() if key in states[stand_in]}
        piece.rest = rest
    device = pieces[0].weight.device
    fusion.update(kernels.store, task.policy.update != "nearest", weights, device)
    fusion.update(kernels.store, True, moments, device)


def _stand_in(task: Task, piece: Piece) -> Tensor:
    stand_in = torch.nn.Parameter(_framed(task, piece, full_precision(piece.weight, piece.hidden)))
    vars(stand_in).update(vars(piece.shard.param))  # some optimizers read marks that users put on a weight
    grad = _framed(task, piece, piece.grad).to(stand_in.dtype)
    if (factor := task.factors[piece.shard]) != 1:
        grad.mul_(factor)
    if (gate := task.gates.get(piece.shard)) is not None:
        multiply_([grad.view(-1)], gate)
        grad.masked_fill_(gate.isnan(), 0)  # the result is not used, but a decomposition of NaNs would raise
    stand_in.grad = grad
    return stand_in


def _state_for(task: Task, piece: Piece) -> State:
    """A copy, since the next piece of this tensor must start from the same counts."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.to(_working_dtype(task, tensor), copy=True)

    rest = {k: copied(v) if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in piece.rest.items()}
    return rest | {key: _framed(task, piece, moment) for key, moment in piece.moments.items()}


def _framed(task: Task, piece: Piece, values: Tensor) -> Tensor:
    """Always a new tensor: how a sum is grouped can depend on how its memory is aligned."""
    frame = values.new_empty(piece.shape, dtype=_working_dtype(task, values))
    if frame.numel() != len(values):
        frame.zero_()
    _range_of(piece, frame).copy_(values)
    return frame


def _range_of(piece: Piece, frame: Tensor) -> Tensor:
    return frame.reshape(-1)[piece.offset : piece.offset + len(piece.weight)]


def _working_dtype(task: Task, stored: Tensor) -> torch.dtype:
    widens = has_update_rule(task.policy) and stored.is_floating_point() and stored.itemsize < 4
    return torch.float32 if widens else stored.dtype


def _stored_dtype(task: Task, shard: Shard, key: str, moment: Tensor) -> torch.dtype:
    if has_update_rule(task.policy) and moment.is_floating_point():
        return layout.moment_dtype(key, task.groups[shard], shard.plan)
    return moment.dtype


def _gated(task: Task, piece: Piece, new: Any, old: Any) -> Any:
    """`old` if the tensor's gate is NaN. What is on the host is left to `take_back`."""
    gate = task.gates.get(piece.shard)
    if gate is None or not (layout.is_device_tensor(new) and layout.is_device_tensor(old)):
        return new
    return torch.where(gate.isnan(), old, new)


def _write(
    task: Task, piece: Piece, key: str, frame: Tensor, target: Tensor, hidden: Tensor | None = None
) -> Iterator[Job]:
    """Store the new values of the weight, or of the moment `key`. What needs rounding comes back as jobs."""
    values = _range_of(piece, frame)
    if piece.shard in task.gates:  # rounding leaves the old values as they are, since the target holds them
        values = _gated(task, piece, values, full_precision(target, hidden))
    if target.dtype != torch.bfloat16 or not has_update_rule(task.policy):
        target.copy_(values)
        return
    name = f"{piece.shard.name}:{key}" if key else piece.shard.name
    tensors = [target, hidden, values.float().contiguous()]
    yield from fusion.jobs_for(
        kernels.StoreScalars(), tensors, piece.start, seed=task.policy.seed, step=task.count, name=name
    )


def _refuse_subclass(task: Task, key: str, moment: Tensor) -> None:
    if type(moment) not in (Tensor, torch.nn.Parameter):
        raise PolicyError(
            f"{type(task.optimizer).__name__} keeps {key} as a {type(moment).__name__}, which cannot be cut into "
            "pieces. Use fp32_master, and set neither `elementwise` nor `per_tensor`."
        )
