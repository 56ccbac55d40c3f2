"""Reduction, accumulation, unused parameters, and what they cost in collectives."""

import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    NO_CLIP,
    SHARDED,
    Dot,
    collectives,
    distance,
    eager,
    gathered,
    on_ranks,
    rank,
    step,
    tensor,
    world_size,
    wrapped_sgd,
)  # fmt: skip
from tests.zoo import LLAMA, SMALL, reference_grads, train, wrapped_adamw

WIDE_SUMS = {
    "fp32_master": pw.load_policy("fp32_master"),
    "bf16_master24": pw.load_policy("bf16_master24"),
    "bf16_sr": pw.load_policy("bf16_sr", accumulate_dtype="float32"),
    "narrow_reduce": pw.Policy(reduce_dtype="bfloat16"),
}


def accumulate(model, optimizer, values, local):
    for index, x in enumerate(values):
        with pw.no_sync(model, enabled=local and index < len(values) - 1):
            optimizer.backward(model(tensor([x, x])))
    return pw.full_grads(model)["w"].tolist()


@pytest.mark.sweep
@on_ranks("single", *DISTRIBUTED, ("fsdp1", 1), policy=WIDE_SUMS, local=[False, True])
def test_micro_batches_add_up_in_the_accumulate_dtype(backend, policy, local):
    model, optimizer = wrapped_sgd(Dot([1.0, 1.0]), WIDE_SUMS[policy], backend)
    sums = runtime_of(model).gradients.micro_batches.sums
    assert accumulate(model, optimizer, [2], local) == [2, 2] and not sums
    for set_to_none in (True, False):
        model.zero_grad(set_to_none)
        assert accumulate(model, optimizer, [256] + [1] * 8, local) == [264, 264]
    with eager():
        optimizer.step()
    assert not sums


@on_ranks(*DISTRIBUTED, last_syncs=[True, False])
def test_no_sync_is_only_a_hint(backend, last_syncs):
    model = pw.wrap_model(LLAMA.build(), "fp32_master", backend)
    for index in range(2):
        with pw.no_sync(model, index == 0 or not last_syncs), collectives() as seen:
            (LLAMA.loss(model, 2 * index + rank()) / 2).backward()
        if index == 0:
            assert not any("allreduce" in name for name, _ in seen)
            shards = runtime_of(model).shards()
            assert all(s.grad is None or len(s.grad) == len(s.local) for s in shards)
    assert distance(pw.full_grads(model), reference_grads(LLAMA, range(4))) < LLAMA.tolerance


@on_ranks(*DISTRIBUTED, policy=["fp32_master", "bf16_sr", "bf16_pure"])
def test_collectives_carry_the_policys_dtypes(backend, policy):
    model = pw.wrap_model(LLAMA.build(), policy, backend)
    for _ in range(3):  # past the first steps' checks
        with collectives() as seen:
            LLAMA.loss(model, rank()).backward()
    seen.remove(("allreduce", torch.uint8))  # the flags of the weights that were used
    assert {dtype for name, dtype in seen if "reduce" in name} == {pw.load_policy(policy).reduce_dtype}
    assert {dtype for name, dtype in seen if "reduce" not in name} == (
        set() if backend == "ddp" else {torch.bfloat16}
    )


@on_ranks(*DISTRIBUTED)
def test_kept_norms_and_a_step_each_add_at_most_one_collective(backend):
    counts = {}
    for norms in (False, True):
        model, optimizer = wrapped_adamw(
            LLAMA, "fp16_master", backend, keep_fp32={"norms": norms}, loss_scale=8
        )
        train(LLAMA, model, optimizer, range(2))
        with collectives() as backward:
            optimizer.backward(LLAMA.loss(model, rank()))
        with collectives() as stepping:
            pw.clip_grad_norm_(model)
            optimizer.step()
        counts[norms] = len(backward)
        assert len(stepping) == 1
    assert 0 < counts[False] <= counts[True] <= counts[False] + 1


@on_ranks("ddp", policy=["fp32_master", "bf16_sr"])
def test_ddp_buckets_launch_during_backward(policy):
    layers = [nn.Linear(1024, 1024) for _ in range(4)]
    model = pw.wrap_model(nn.Sequential(*layers), policy, "ddp")
    for _ in range(3):  # DDP sizes its buckets after the first backward
        x, launched = torch.ones(1, 1024, device=DEVICE, requires_grad=True), []
        with collectives() as seen:
            x.register_hook(lambda _, launched=launched, seen=seen: launched.append(len(seen)))
            model(x).sum().backward()
    assert launched[0] >= 1


@on_ranks(*DISTRIBUTED)
def test_a_kept_scalar_is_averaged(backend):
    model, optimizer = wrapped_sgd(
        Dot(1.0), "fp32_master", backend, 0.25, clip=NO_CLIP, keep_fp32={"names": ["w"]}
    )
    optimizer.backward(model(tensor(1.0 + 2 * rank())))
    assert pw.full_grads(model)["w"].item() == 2
    optimizer.step()
    assert gathered(runtime_of(model).shards()[0].local.item()) == [0.5, 0.5]


class Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(self, x, chosen):
        return self.experts[chosen](x)


@on_ranks(*DISTRIBUTED, unused_params=[True, False], weight=[1.0, [1.0]])
def test_ranks_may_route_to_different_experts(backend, unused_params, weight):
    config = pw.BackendConfig(backend, unused_params=unused_params)
    model = pw.wrap_model(Experts(Dot(weight) for _ in range(3)), "fp32_master", config)
    for turn in range(3):
        model.zero_grad()
        model(tensor(2.0), (rank() + turn) % 2).backward()
        assert [grad.item() for grad in pw.full_grads(model).values()] == [1, 1, 0]


@on_ranks(*SHARDED)
def test_ranks_that_call_different_units_get_an_error(backend):
    def build(**options):
        experts = Experts(nn.Sequential(Dot([1.0, 1.0])) for _ in range(2))
        return wrapped_sgd(experts, "fp32", {"name": backend, **options})

    x = tensor([2, 2])
    with pytest.raises(pw.PolicyError, match="Rank 0 reached experts.0 while rank 1 reached experts.1"):
        build()[0](x, rank())
    model, optimizer = build()
    for chosen in (0, 1):
        step(model, optimizer, x, chosen)
    with pytest.raises(pw.PolicyError, match="Ranks called different units"):
        step(model, optimizer, x, rank())
    model, _ = build(unused_params=True)
    model(x, rank()).backward()
    assert [grad.tolist() for grad in pw.full_grads(model).values()] == [[1, 1], [1, 1]]


@on_ranks()
def test_tied_weights_stay_tied(backend):
    embedding, head = (
        nn.Embedding.from_pretrained(torch.tensor([[1.0], [2.0]]), False),
        nn.Linear(1, 2, False),
    )
    head.weight = embedding.weight
    model, optimizer = wrapped_sgd(nn.Sequential(embedding, head), "fp32_master", backend, dither=False)
    optimizer.backward(model(tensor([0], torch.long)).sum())
    assert {name: grad.tolist() for name, grad in pw.full_grads(model).items()} == {"0.weight": [[4], [1]]}
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(17**0.5)
    assert [weight.tolist() for weight in pw.full_state_dict(model).values()] == [[[-3], [1]]] * 2
    assert model(tensor([0], torch.long)).tolist() == [[9, -3]]


@on_ranks(style=["summed", "retained", "interleaved", "in_turn"])
def test_several_losses_in_one_step(backend, style):
    model, optimizer = wrapped_adamw(SMALL, "fp16_master", backend, loss_scale=1024)
    seeds = [2 * rank(), 2 * rank() + 1]

    def run():
        if style == "summed":
            optimizer.backward(sum(SMALL.loss(model, seed) for seed in seeds) / 2)
        elif style == "in_turn":
            for seed in seeds:
                optimizer.backward(SMALL.loss(model, seed) / 2)
        elif style == "interleaved":
            for loss in [SMALL.loss(model, seed) for seed in seeds]:
                optimizer.backward(loss / 2)
        else:
            loss = sum(SMALL.loss(model, seed) for seed in seeds)
            optimizer.backward(loss / 4, retain_graph=True)
            optimizer.backward(loss / 4)

    if backend == "fsdp1" and style in ("retained", "interleaved"):
        with pytest.raises(pw.PolicyError, match="second one"):
            run()
        return
    for _ in range(2):
        optimizer.zero_grad()
        run()
        assert distance(pw.full_grads(model), reference_grads(SMALL, range(2 * world_size()))) < 0.005


@on_ranks(shard=["zero2", "zero3"], kept=[0, 1])
def test_a_forward_that_backward_leaves_out(backend, shard, kept):
    model = pw.wrap_model(SMALL.build(), "fp32_master", {"name": backend, "shard": shard})
    for _ in range(2):
        model.zero_grad()
        [SMALL.loss(model, rank() if index == kept else 9) for index in range(2)][kept].backward()
        assert distance(pw.full_grads(model), reference_grads(SMALL, range(world_size()))) < SMALL.tolerance


@on_ranks("single", "ddp")
def test_a_gradient_penalty_is_not_a_backward(backend):
    model, optimizer = wrapped_sgd(Dot([3.0]), "fp16_master", backend, 0.25, loss_scale=4, clip=NO_CLIP)
    x = tensor([1.0]).requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    optimizer.backward(output + slope.square().sum())
    optimizer.step()
    assert pw.full_state_dict(model)["w"].item() == 3 - 0.25 * (1 + 6)
