"""Faults and runs that need two ranks."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import precisionwrap as pw
from tests.diagnostics import rounding_cases
from tests.diagnostics.cases import Case, collector
from tests.diagnostics.harness import example, watch, watch_and_check_bits
from tests.diagnostics.loops import Block, Net, adamw, batches, clip_by_hand, cross_entropy, train
from tests.helpers import DEVICE

CASES: dict[str, Case] = {}
case = collector(CASES)
BF16, FP32 = torch.bfloat16, torch.float32
GATHER_INTO = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def fsdp1(model: nn.Module, *dtypes: torch.dtype, original: bool = True, **options: object) -> nn.Module:
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        mixed_precision=MixedPrecision(*dtypes),
        device_id=torch.empty(0, device=DEVICE).device,
        use_orig_params=original,
        **options,
    )


def fsdp2(model: nn.Module, *dtypes: torch.dtype, **options: object) -> nn.Module:
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(*dtypes), **options)
    return model


def clipping(model: nn.Module) -> Callable[[int], object]:
    return lambda step: clip_grad_norm_(model.parameters(), 0.5)


@case("local-clip", "layers.0.fc.weight", "that shard's norm")
def fsdp1_with_torch_clip(planted: bool) -> nn.Module:
    model = fsdp1(Net(), original=False)
    return train(model, before_step=clipping(model) if planted else lambda step: model.clip_grad_norm_(0.5))


@case("local-clip", "stem.weight", "different factors")
def fsdp2_with_a_clip_by_hand(planted: bool) -> nn.Module:
    model = fsdp2(Net())
    return train(model, before_step=lambda step: clip_by_hand(model, 0.1, reduce=not planted))


@case("clip-before-unscale", says="256 times")
def fsdp1_clip_while_scaled(planted: bool) -> nn.Module:
    model = fsdp1(Net(), torch.float16, FP32)
    optimizer, scaler = adamw(model), ShardedGradScaler(DEVICE.type, init_scale=256)

    def clip(step: int) -> None:
        if not planted:
            scaler.unscale_(optimizer)
        model.clip_grad_norm_(1.0)

    return train(model, optimizer, scaler=scaler, before_step=clip)


@case("low-precision-sum", "head.weight", "2 ranks in bfloat16")
def fsdp2_default_reduce_dtype(planted: bool) -> nn.Module:
    model = fsdp2(Net(), BF16, None if planted else FP32)
    return train(model, before_step=clipping(model), micro_batches=2)


@case("low-precision-sum", "head.weight", "2 micro-batches in bfloat16")
def fsdp1_no_sync(planted: bool) -> nn.Module:
    model = fsdp1(Net(), BF16, FP32)

    def first_micro_batch(step: int) -> None:
        with model.no_sync() if planted else contextlib.nullcontext():
            model(torch.ones(2, 32, device=DEVICE)).float().mean().backward()

    return train(model, before_forward=first_micro_batch)


class WithItsLoss(Net):
    """Multiplies its loss by a learned number, which FSDP1 cuts out of a larger 16-bit tensor."""

    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.gain, self.widen = nn.Parameter(torch.ones(1, device=DEVICE)), widen

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return (output.float() if self.widen else output).square().mean() * self.gain.float()


@case("low-precision-loss", says="value is rounded to bfloat16")
def loss_inside_fsdp1(planted: bool) -> nn.Module:
    return train(fsdp1(WithItsLoss(widen=not planted), BF16, FP32), loss_of=lambda loss, target: loss)


@case("low-precision-sum", "head.weight", "2 ranks in float16")
def ddp_compression(planted: bool) -> nn.Module:
    model = DistributedDataParallel(Net())
    model.register_comm_hook(
        None, default_hooks.fp16_compress_hook if planted else default_hooks.allreduce_hook
    )
    return train(model, autocast=BF16, before_step=clipping(model))


def average_by_hand(model: nn.Module, dtype: torch.dtype = FP32, skip: str = "") -> Callable[[int], None]:
    def average(step: int) -> None:
        for name, p in model.named_parameters():
            if name != skip:
                dist.all_reduce(total := p.grad.to(dtype))
                p.grad.copy_(total / dist.get_world_size())

    return average


@case("low-precision-sum", says="2 ranks in bfloat16")
def all_reduce_by_hand(planted: bool) -> nn.Module:
    model = Net()
    return train(model, before_step=average_by_hand(model, BF16 if planted else FP32))


@case("replica-drift", "layers.1.norm.weight", "1 replicated tensor")
def one_gradient_left_out(planted: bool) -> nn.Module:
    model = Net()
    return train(model, before_step=average_by_hand(model, skip="layers.1.norm.weight" if planted else ""))


@case("replica-drift", "stem.weight", "before the first step")
def no_first_broadcast(planted: bool) -> nn.Module:
    model = Net(seed=dist.get_rank() if planted else 0)
    return train(model, before_step=average_by_hand(model))


@case("replica-drift", "stem.weight", "not averaged")
def ddp_bypassed(planted: bool) -> nn.Module:
    model = DistributedDataParallel(Net())
    return train(model.module if planted else model)


@case("replica-drift", "head.weight", "2 replicated tensors")
def module_hidden_from_fsdp(planted: bool) -> nn.Module:
    model = Net()
    return train(fsdp1(model, ignored_modules=[model.head] if planted else None))


@case("stale-optimizer", "layers.2.fc.weight", "16 of 16 trainable")
def optimizer_before_fsdp2(planted: bool) -> nn.Module:
    model = Net()
    early = adamw(model)
    return train(fsdp2(model), early if planted else None)


def plain_gather(x: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return parts


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return torch.cat(plain_gather(x))

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        dist.all_reduce(grad := grad.contiguous().clone())
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


def contrastive(gather: Callable[[Tensor], Tensor]) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output @ gather(output).T, target)

    return train(DistributedDataParallel(Net()), loss_of=loss_of)


@case("detached-gather")
def gather_against_a_function(planted: bool) -> nn.Module:
    return contrastive((lambda x: torch.cat(plain_gather(x))) if planted else Gather.apply)


@case("detached-gather")
def detached_gather_against_torch(planted: bool) -> nn.Module:
    def with_own_part(x: Tensor) -> Tensor:
        whole = x.new_empty(2 * len(x), x.shape[1])
        getattr(dist, GATHER_INTO)(whole, x.detach())
        parts = list(whole.chunk(2))
        parts[dist.get_rank()] = x
        return torch.cat(parts)

    return contrastive(with_own_part if planted else lambda x: all_gather_tensor(x, 0, dist.group.WORLD))


@case("detached-gather")
def gather_for_the_loss_against_for_a_metric(planted: bool) -> nn.Module:
    def gather(x: Tensor) -> Tensor:
        everyone = torch.cat(plain_gather(x))
        assert everyone.argmax(1).float().mean() >= 0
        return everyone if planted else x

    return contrastive(gather)


def in_the_list(x: Tensor) -> Tensor:
    parts = plain_gather(x)
    parts[dist.get_rank()] = x
    return torch.cat(parts)


def in_front(x: Tensor) -> Tensor:
    others = [part for rank, part in enumerate(plain_gather(x)) if rank != dist.get_rank()]
    return torch.cat([x, *others])


def in_place(x: Tensor) -> Tensor:
    whole = x.new_empty(2 * len(x), x.shape[1])
    getattr(dist, GATHER_INTO)(whole, x.detach())
    whole[dist.get_rank() * len(x) : (dist.get_rank() + 1) * len(x)] = x
    return whole


WAYS_TO_PUT_BACK = {way.__name__: way for way in (in_the_list, in_front, in_place)}


def matching(first: Tensor, second: Tensor) -> Tensor:
    """Each row of `first` must pick out the same row of `second`."""
    return cross_entropy(first @ second.T, torch.arange(len(first), device=DEVICE))


def one_loss(first: Callable, second: Callable, factor: float = 2) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda output, target: matching(first(output.tanh()), second(output.roll(1, 1))) * factor


def check_put_back(way: str) -> None:
    check_exact(WAYS_TO_PUT_BACK[way], factor=2)


def check_snippet(code: str) -> None:
    exec(code, names := {"torch": torch, "dist": dist})
    check_exact(names["Gather"].apply, factor=1)


def check_exact(gather: Callable[[Tensor], Tensor], factor: float) -> None:
    """The gradient is that of one process with the whole batch."""
    model, alone = DistributedDataParallel(Net()), Net()
    x, y = next(batches())
    one_loss(gather, gather, factor)(model(x), y).backward()
    one_loss(torch.clone, torch.clone, 1)(alone(torch.cat(plain_gather(x))), y).backward()
    for got, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.grad, expected.grad)


@case("detached-gather", says="not multiplied by the number of ranks")
def own_slice_put_back_against_scaled_too(planted: bool) -> nn.Module:
    loss_of = one_loss(in_the_list, in_the_list, 1 if planted else dist.get_world_size())
    return train(DistributedDataParallel(Net()), loss_of=loss_of)


@case("detached-gather", says="at most its own rank's")
def one_of_two_slices_put_back(planted: bool) -> nn.Module:
    second = (lambda x: torch.cat(plain_gather(x))) if planted else in_place
    return train(DistributedDataParallel(Net()), loss_of=one_loss(in_the_list, second), micro_batches=2)


@case("detached-gather", says="at most its own rank's")
def scaled_loss_of_own_rows_against_all_rows(planted: bool) -> nn.Module:
    loss_of = one_loss(torch.clone if planted else in_front, in_front)
    return train(DistributedDataParallel(Net()), loss_of=loss_of, autocast=BF16)


@case("lost-updates", "2.weight", "did not move as far as was due")
def broken_rounding_on_fsdp1(planted: bool) -> nn.Module:
    return rounding_cases.under("bf16_sr", 0x8000 if planted else None, 2e-6, "fsdp1")


@case("stalled-average", "stem.weight")
def sharded_average(planted: bool) -> nn.Module:
    model, average = fsdp2(Net()), fsdp2(Net().to(BF16 if planted else FP32).requires_grad_(False))

    @torch.no_grad()
    def update(step: int) -> None:
        for own, weight in zip(average.parameters(), model.parameters(), strict=True):
            own.lerp_(weight.to(own.dtype), 0.001)

    return train(model, before_forward=update)


@case("non-finite", "layers.2.fc", "step 2 on rank 1")
def nan_on_one_rank(planted: bool) -> nn.Module:
    model = fsdp2(Net())

    def poison(step: int) -> None:
        if planted and step == 2 and dist.get_rank() == 1:
            model.layers[2].fc.register_forward_hook(lambda module, args, output: output * torch.nan)

    return train(model, before_forward=poison)


def under_policy(policy: str, backend: str, fault_at: int | None = None) -> nn.Module:
    model = pw.wrap_model(Net(), policy, backend)
    weight = dict(model.named_parameters())["layers.1.fc.weight"]
    optimizer = pw.wrap_optimizer(adamw(model), model)
    return train(model, optimizer, before_step=lambda step: step == fault_at and weight.grad.mul_(1.25))


def with_a_reference(shard: Callable[..., nn.Module]) -> nn.Module:
    """FSDP writes to a frozen model's 16-bit tensors, and frees them. That is no average."""
    model, reference = shard(Net()), shard(Net().bfloat16().requires_grad_(False))
    return train(model, before_forward=lambda step: reference(torch.ones(2, 32, device=DEVICE)))


def split_by_hand() -> nn.Module:
    return train(Net(seed=dist.get_rank()))


BACKENDS = ("ddp", "fsdp1", "fsdp2")
POLICIES = ("fp32_master", "fp16_master", "bf16_sr")
PLAIN: dict[str, Callable[[], object]] = {
    "plain ddp": lambda: train(DistributedDataParallel(Net())),
    "plain fsdp1": lambda: train(fsdp1(Net())),
    "plain fsdp1, flat": lambda: train(fsdp1(Net(), original=False)),
    "plain fsdp2": lambda: train(fsdp2(Net())),
    "plain fsdp2, by columns": lambda: train(fsdp2(Net(), shard_placement_fn=lambda p: Shard(p.ndim - 1))),
}
RUNS: dict[str, Callable[[], object]] = {
    **PLAIN,
    **{f"{p} {b}": functools.partial(under_policy, p, b) for p in POLICIES for b in BACKENDS},
    "fault at step 5": functools.partial(under_policy, "fp32_master", "fsdp2", 5),
    "reference fsdp1": functools.partial(with_a_reference, fsdp1),
    "reference fsdp2": functools.partial(with_a_reference, fsdp2),
    "split by hand": split_by_hand,
    "other_device.py --bad-kernel": functools.partial(example, "other_device.py", "--bad-kernel"),
    **{
        f"{name}{port}.py": functools.partial(example, f"{name}{port}.py")
        for name in ("fsdp_fp16", "other_device")
        for port in ("", "_ported")
    },
}


def log(name: str, folder: Path) -> None:
    """Called on each rank."""
    watch(RUNS[name], folder)


def log_case(name: str, planted: bool, folder: Path) -> None:
    watch_and_check_bits(functools.partial(CASES[name].train, planted), folder)


def log_policy(backend: str, folder: Path) -> None:
    watch_and_check_bits(RUNS[f"fp32_master {backend}"], folder)
