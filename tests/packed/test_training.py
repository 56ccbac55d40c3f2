"""A packed base gives the bits of a model that holds the dequantised values."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import precisionwrap as pw
from precisionwrap.internals import torch_private, versions
from precisionwrap.packed.placeholder import PackedWeight
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, DISTRIBUTED, SHARDED, assert_identical, on_ranks, rank
from tests.packed.models import (
    WEIGHTS,
    adamw,
    adapted,
    blocks,
    dequantise,
    events,
    held_bytes,
    loss_of,
    policy,
    tokens,
    train,
    twins,
)

pytestmark = pytest.mark.sweep

LAYOUTS = [("single", 1), *((backend, size) for backend in DISTRIBUTED for size in (1, 2, 3))]


@on_ranks(*LAYOUTS, model=["all linear", "dora", "conv1d", "experts", "one block"], form=["nf4", "int8"])
def test_training_gives_the_bits_of_the_dequantised_model(backend, model, form):
    packed, plain = twins(backend, partial(adapted, model), form=form)
    assert_identical(train(packed), train(plain))


@on_ranks("single", "ddp", "fsdp2")
def test_adapters_on_the_experts_may_parametrize_a_packed_weight(backend):
    assert_identical(*map(train, twins(backend, partial(adapted, "adapted experts"))))


@on_ranks("fsdp1")
def test_without_packing_fsdp1_refuses_such_adapters(backend):
    with pytest.raises(pw.PolicyError, match="target_parameters.*Use fsdp2"):
        loss_of(pw.wrap_model(adapted("adapted experts"), "fp32_master", backend))


SETTINGS = {
    "fp32 files": (torch.float32, "fp32_master", {}),
    "fp16 files": (torch.float16, "bf16_sr", {}),
    "rounded twice": (torch.float32, "bf16_sr", {"compute_dtype": "float32"}),
    "autocast": (torch.bfloat16, "bf16_autocast", {}),
    "loss scale": (torch.bfloat16, "fp16_master", {"loss_scale": 64.0}),
    "update in backward": (torch.bfloat16, "bf16_lean", {}),
    "reproducible": (torch.bfloat16, "fp32_master", {"reproducible": True}),
}


@on_ranks(settings=SETTINGS)
def test_so_does_any_policy_with_files_of_any_dtype(backend, settings):
    dtype, name, overrides = SETTINGS[settings]
    packed, plain = twins(backend, partial(adapted, "conv1d", dtype), name, **overrides)
    assert_identical(train(packed), train(plain))


@on_ranks("single", model=["all linear", "conv1d", "experts"])
def test_autocast_keeps_no_copy_of_a_packed_weight(backend, model):
    def saved_bytes(wrapped):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss_of(wrapped).backward()
        wrapped.zero_grad()
        return sum(storage.nbytes() for storage in saved.values())

    def build():
        net = adapted(model)
        net.enable_input_require_grads()  # so that backward needs every weight
        net.config._experts_implementation = "eager"  # one product for each expert, which autocast casts
        return net

    packed, plain = twins(backend, build, "bf16_autocast")
    weights = sum(tensor.numel for tensor in runtime_of(packed).plan.params if tensor.packed)
    assert saved_bytes(plain) - saved_bytes(packed) > 1.4 * weights  # 2, but for experts without a token
    assert_identical(train(packed), train(plain))


@on_ranks("fsdp2", "single")
def test_a_block_may_hold_weights_of_several_dtypes(backend):
    def build():
        model = adapted()
        blocks(model)[1].mlp.up_proj.base_layer.float().weight.mul_(1.001)
        return model

    packed, plain = twins(backend, build)
    assert_identical(train(packed), train(plain))


def checkpointed(how):
    model = adapted()
    if how == "inside the blocks":
        for block in blocks(model):
            block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=False)
    elif how == "wrappers":
        apply_activation_checkpointing(model, check_fn=lambda module: module in blocks(model))
    else:
        options = {"use_reentrant": how == "reentrant"}
        if how == "selective":
            options["context_fn"] = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        versions.enable_checkpointing(model, options)
    return model


@on_ranks(
    how=["reentrant", "non-reentrant", "selective", "inside the blocks", "wrappers"],
    name=["fp32_master", "bf16_autocast"],
)
def test_activation_checkpointing_widens_each_block_twice_a_step(backend, how, name):
    packed, plain = twins(backend, partial(checkpointed, how), name)
    with events() as seen:
        got = train(packed)
    assert_identical(got, train(plain))
    assert [block for event, block in seen if event == "widen"] == 2 * [0, 1, 2, 2, 1, 0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.adapter = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x):
        return self.up_proj(self.adapter(x)).tanh()


@pytest.mark.slow
@on_ranks(how=["forward", "module", "whole model"])
def test_compiled_blocks_share_one_graph(backend, how):
    def run(form):
        torch._dynamo.reset()
        torch.manual_seed(0)
        compiler, layers = CompileCounterWithBackend("aot_eager"), nn.Sequential(Block(), Block(), Block())
        model = nn.Sequential(layers) if form else dequantise(nn.Sequential(layers))
        for index, block in enumerate(layers if form else ()):
            if how == "forward":
                block.forward = torch.compile(block.forward, backend=compiler, fullgraph=True)
            elif how == "module":
                layers[index] = torch.compile(block, backend=compiler)
        model = pw.wrap_model(model, policy("fp32", form), backend)
        if form and how == "whole model":
            model.compile(backend=compiler)
        x = torch.randn(2, 8, device=DEVICE, requires_grad=True)
        return train(model, loss=lambda model, step: model(x * 2).sum()), compiler.frame_count

    (got, graphs), (expected, _) = run("nf4"), run(None)
    assert_identical(got, expected)
    assert graphs > 0 if how == "whole model" else graphs == 1


@pytest.mark.slow
@on_ranks(("fsdp1", 4), ("fsdp2", 4))
def test_a_hybrid_mesh_shards_within_each_replica(backend, tmp_path):
    packed, plain = twins(backend, mesh=init_device_mesh(DEVICE.type, (2, 2)))
    assert_identical(train(packed), train(plain))
    assert held_bytes(packed) == WEIGHTS * 34 / 64 / 2
    pw.save_checkpoint(tmp_path, packed)
    pw.load_checkpoint(tmp_path, pw.wrap_model(adapted(), policy(), "ddp"))


@on_ranks(*SHARDED, config=["zero2", "inner units"])
def test_the_backends_options_change_nothing(backend, config):
    options = {"zero2": {"shard": "zero2", "unused_params": True}, "inner units": {"units": ["*.mlp"]}}
    packed, plain = twins({"name": backend, **options[config]})
    assert_identical(train(packed), train(plain))


@on_ranks(*DISTRIBUTED)
def test_ranks_may_share_each_sequence(backend):
    def loss(model, step):
        ids = torch.arange(3 + step, 19 + step, device=DEVICE).view(2, 8)  # the same on both ranks
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    models = twins({"name": backend, "context": 2}, partial(checkpointed, "non-reentrant"))
    assert_identical(*(train(model, loss=loss) for model in models))


@on_ranks()
def test_generating_scoring_without_the_adapter_and_averaging(backend):
    def run(model):
        optimizer, average = adamw(model), pw.Ema(model, 0.5)
        with torch.inference_mode():
            results = {"first": loss_of(model)}

        def preference(model, step):
            with torch.no_grad(), model.disable_adapter():
                reference = loss_of(model, step)
            return (loss_of(model, step) - reference).sigmoid() + loss_of(model, step + 1)

        results |= train(model, loss=preference, optimizer=optimizer)
        average.update()
        with average.applied():
            results["text"] = model.generate(
                tokens(), pad_token_id=0, min_new_tokens=3, max_new_tokens=3, do_sample=False
            )
        return results

    assert_identical(*map(run, twins(backend)))


@on_ranks(inner=["plain", "checkpointed"])
def test_a_loss_may_start_inside_a_block(backend, inner):
    def loss(model, step):
        features = []
        with blocks(model)[1].mlp.register_forward_hook(lambda _, args, output: features.append(output)):
            loss_of(model, step)
        return features[0].float().square().mean()

    build = partial(checkpointed, "inside the blocks") if inner == "checkpointed" else adapted
    assert_identical(*(train(model, loss=loss) for model in twins(backend, build)))


def test_a_graph_may_be_used_twice_and_differentiated_again():
    def build():
        model = adapted()
        model.set_attn_implementation("eager")
        return model

    def loss(model, step):
        value = loss_of(model, step)
        grads = torch.autograd.grad(
            value, [p for p in model.parameters() if p.requires_grad], create_graph=True
        )
        return value + sum(grad.square().sum() for grad in grads)

    assert_identical(*(train(model, loss=loss) for model in twins("single", build, "fp32")))


def test_autograd_still_refuses_a_saved_tensor_that_has_changed():
    model = pw.wrap_model(adapted(), policy("fp32"))
    optimizer, first = adamw(model), loss_of(model)
    train(model, 1, optimizer=optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_pass_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    packed, plain = twins("single")
    with blocks(packed)[1].mlp.register_forward_hook(fail), pytest.raises(error):
        loss_of(packed)
    assert torch_private.saved_tensor_hooks() is None
    assert isinstance(blocks(packed)[1].mlp.up_proj.weight, PackedWeight)
    with blocks(packed)[1].mlp.register_full_backward_hook(fail), pytest.raises(error):
        loss_of(packed).backward()
    packed.zero_grad()
    assert_identical(train(packed), train(plain))


@on_ranks("fsdp2", "fsdp1", "single")
def test_blocks_that_share_a_weight_are_widened_with_the_root(backend):
    def build():
        model = checkpointed("non-reentrant")
        first, second = (block.mlp.up_proj.base_layer for block in blocks(model)[:2])
        second.weight = first.weight
        return model

    packed, plain = twins(backend, build)
    assert len(runtime_of(packed).plan.units[-1].packed) == 13
    assert_identical(train(packed), train(plain))


@on_ranks(*SHARDED)
def test_ranks_that_call_different_blocks_are_refused(backend):
    model = pw.wrap_model(adapted("one block"), policy(), backend)
    if rank() == 1:
        blocks(model)[0], blocks(model)[2] = blocks(model)[2], blocks(model)[0]
    with pytest.raises(pw.PolicyError, match="every rank to call the same units"):
        loss_of(model)
