"""Sharding modes, meshes, checkpointing and compilation change no gradient."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    SHARDED,
    Dot,
    assert_identical,
    collectives,
    distance,
    on_ranks,
    rank,
    tensor,
    world_size,
)  # fmt: skip
from tests.zoo import LLAMA, MODELS, SMALL, llama, reference_grads, train


def gradients(model, backend, policy="fp32_master", case=LLAMA, **options):
    model = pw.wrap_model(model, policy, backend, **options)
    case.loss(model, rank()).backward()
    return pw.full_grads(model)


@on_ranks(*SHARDED, options=[{"shard": "zero2"}, {"units": ["*.mlp", "*.q_proj"]}, {"unused_params": True}])
def test_options_change_no_bit(backend, options):
    assert_identical(gradients(LLAMA.build(), {"name": backend, **options}), gradients(LLAMA.build(), "ddp"))


@on_ranks(*SHARDED)
def test_a_large_exclusion_is_a_unit_of_its_own(backend):
    def build():
        torch.manual_seed(0)
        return llama(vocab_size=8200)

    policy = pw.Policy(keep_fp32={"names": ["lm_head"]})
    assert_identical(gradients(build(), backend, policy), gradients(build(), "ddp", policy))
    assert "4 units" in pw.describe(pw.wrap_model(build(), policy, backend))


def trains_like_plain_torch(backend, **options):
    plain = LLAMA.build().to(DEVICE)
    model = pw.wrap_model(
        LLAMA.build(seed=rank()), pw.load_policy("fp32", clip={"max_norm": 0.5}), backend, **options
    )
    ours = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), model)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.5, momentum=0.9)
    for step in range(3):
        train(LLAMA, model, ours, [step])
        LLAMA.loss(model, 99)  # a forward that no backward follows
        for each in range(world_size()):
            (LLAMA.loss(plain, step * 8 + each) / world_size()).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        theirs.step()
        theirs.zero_grad()
        assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert distance(pw.full_state_dict(model), plain.cpu().state_dict()) < 1e-6


@pytest.mark.sweep
@on_ranks("single", *((name, size) for name in DISTRIBUTED for size in (1, 2, 3)), shard=["zero2", "zero3"])
def test_any_world_size_trains_like_plain_torch(backend, shard):
    trains_like_plain_torch({"name": backend, "shard": shard})


@on_ranks(*((name, 4) for name in DISTRIBUTED), shard=["zero2", "zero3"])
def test_a_hybrid_mesh_trains_like_plain_torch(backend, shard):
    trains_like_plain_torch({"name": backend, "shard": shard}, mesh=init_device_mesh(DEVICE.type, (2, 2)))


@on_ranks(*((name, 4) for name in DISTRIBUTED))
def test_a_hybrid_mesh_starts_from_rank_0_and_counts_each_element_once(backend):
    model = Dot([rank() + 1.0] * 2)
    model.register_buffer("statistic", torch.full((2,), rank() + 1.0))
    model = pw.wrap_model(model, "fp32_master", backend, mesh=init_device_mesh(DEVICE.type, (2, 2)))
    assert [t.tolist() for t in (*pw.full_state_dict(model).values(), model.statistic)] == [[1, 1]] * 3
    assert model(tensor([1, 1])).item() == 2
    model(tensor([3, 4])).backward()
    assert pw.clip_grad_norm_(model).item() == 5
    assert pw.full_grads(model)["w"].tolist() == pytest.approx([0.6, 0.8])


@on_ranks(*((name, 4) for name in DISTRIBUTED))
def test_a_mesh_of_some_ranks_keeps_to_itself(backend):
    pair = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("job", "data"))["data"]
    model = pw.wrap_model(Dot([float(rank())] * 2), "fp32", backend, mesh=pair)
    model(tensor([rank(), 0])).backward()
    assert pw.full_state_dict(model)["w"].tolist() == [rank() // 2 * 2] * 2
    assert pw.clip_grad_norm_(model).item() == rank() // 2 * 2 + 0.5


@on_ranks(*((name, 3) for name in DISTRIBUTED), fused=[False, True])
def test_empty_shards(backend, fused):
    model = pw.wrap_model(Dot([1.0]), "fp32_master", backend)
    optimizer = pw.wrap_optimizer(
        torch.optim.AdamW(model.parameters(), 0.25, weight_decay=0, fused=fused), model
    )
    optimizer.backward(model(tensor([3.0 * rank()])))
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx(3)
    assert pw.full_state_dict(model)["w"].item() == pytest.approx(0.75)


def checkpointed(model, how):
    if how == "torch":
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    model.config.use_cache = False
    return model


@pytest.mark.sweep
@on_ranks(how=["hugging_face", "reentrant", "torch"], unused_params=[False, True])
def test_activation_checkpointing_changes_no_bit(backend, how, unused_params):
    backend, model, calls = {"name": backend, "unused_params": unused_params}, LLAMA.build(), []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_identical(gradients(checkpointed(model, how), backend), gradients(LLAMA.build(), backend))
    assert len(calls) == 2


@on_ranks(checkpointing=[False, True])
def test_compiled_blocks_share_one_unbroken_graph(backend, checkpointing):
    torch.compiler.reset()
    counter, model = CompileCounter(), SMALL.build()
    for index, block in enumerate(model.blocks):
        block = checkpoint_wrapper(block) if checkpointing else block
        model.blocks[index] = torch.compile(block, backend=counter, fullgraph=True)
    model = pw.wrap_model(model, "fp32_master", backend)
    for _ in range(2):
        model.zero_grad()
        SMALL.loss(model, rank()).backward()
    assert counter.frame_count == 1
    assert_identical(pw.full_grads(model), gradients(SMALL.build(), backend, case=SMALL))


@pytest.mark.sweep
@pytest.mark.slow
@on_ranks(when=["before", "after", "in_place"])
def test_a_compiled_llama(backend, when):
    torch.compiler.reset()
    model = LLAMA.build()
    model.config.use_cache = False
    if when == "in_place":
        for layer in model.model.layers:
            layer.compile(backend="eager")
    model = pw.wrap_model(
        torch.compile(model, backend="eager") if when == "before" else model, "fp32_master", backend
    )
    model = torch.compile(model, backend="eager") if when == "after" else model
    LLAMA.loss(model, rank()).backward()
    assert pw.full_state_dict(model).keys() == LLAMA.build().state_dict().keys()
    assert distance(pw.full_grads(model), reference_grads(LLAMA, range(world_size()))) < LLAMA.tolerance


@on_ranks("fsdp1")
def test_compiling_again_between_micro_batches(backend):
    torch.compiler.reset()
    plain, model = SMALL.build().to(DEVICE), SMALL.build()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="eager")
    model = pw.wrap_model(model, "fp32", backend)
    for rows in (2, 3):
        for each in (plain, model):
            each(torch.ones(rows, 5, device=DEVICE), torch.ones(rows, device=DEVICE)).backward()
    assert distance(pw.full_grads(model), {name: p.grad.cpu() for name, p in plain.named_parameters()}) < 1e-6


@on_ranks(*SHARDED)
def test_lora_with_checkpointing(backend):
    case = MODELS["lora"]
    model = case.build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_identical(gradients(model, backend, case=case), gradients(case.build(), "ddp", case=case))


@on_ranks(*SHARDED)
def test_zero2_gathers_once(backend):
    gathers = {}
    for shard in ("zero2", "zero3"):
        model = pw.wrap_model(LLAMA.build(), "fp32_master", {"name": backend, "shard": shard})
        loss = LLAMA.loss(model, 0)
        with collectives() as seen:
            loss.backward()
        gathers[shard] = sum("gather" in name for name, _ in seen)
    assert gathers == {"zero2": 0, "zero3": 2}


@on_ranks(policy=["fp32_master", "bf16_sr"])
def test_code_that_aot_autograd_compiles_takes_the_weights_that_we_watch(backend, policy):
    """Gathered, cast and frozen weights are of subclasses of ours. Dynamo's own backends would not notice."""

    class Net(nn.Module):
        def __init__(self, compile):
            super().__init__()
            torch.manual_seed(0)
            self.blocks = nn.ModuleList(compile(nn.Sequential(nn.Linear(4, 4))) for _ in range(2))
            self.blocks[1].requires_grad_(False)
            self.head, self.project = nn.Linear(4, 4), compile(lambda x, weight: x @ weight.T)

        def forward(self, x):
            return self.project(self.blocks[1](self.blocks[0](x)), self.head.weight).sum()

    torch.compiler.reset()
    grads = []
    for compile in (lambda code: code, lambda code: torch.compile(code, backend="aot_eager")):
        model = pw.wrap_model(Net(compile), policy, backend)
        model(torch.ones(2, 4)).backward()
        grads.append(pw.full_grads(model))
    assert_identical(*grads)
