"""The wrapper as a module, and what it refuses."""

import gc
import subprocess
import sys
import weakref

import pytest
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import precisionwrap as pw
from precisionwrap.errors import PrecisionWarning
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, DISTRIBUTED, SHARDED, Dot, assert_identical, on_ranks, rank, tensor
from tests.zoo import LLAMA, SMALL, llama


@on_ranks()
def test_it_stands_in_for_the_model(backend):
    plain = LLAMA.build()
    model = pw.wrap_model(LLAMA.build(), "fp32_master", backend)
    assert model.config.hidden_size == 32 and len(model.model.layers) == 2
    assert list(dict(model.named_parameters())) == list(dict(plain.named_parameters()))
    assert list(dict(model.named_buffers())) == list(dict(plain.named_buffers()))
    assert_identical({k: v.cpu() for k, v in model.state_dict().items()}, plain.state_dict())
    assert bool(pw.full_state_dict(model, rank0_only=True)) == (rank() == 0)
    assert not any(module.training for module in model.eval().modules())
    model.generation_config = "replaced"
    assert runtime_of(model).model.generation_config == "replaced"
    assert model.to(DEVICE) is model
    assert f"on {backend}" in pw.describe(model) and "16.0 bytes" in pw.describe(model)


@on_ranks()
def test_load_state_dict_reaches_the_next_forward(backend):
    model, other = pw.wrap_model(LLAMA.build(), "fp32", backend), LLAMA.build(seed=1)
    LLAMA.loss(model, 0)  # leaves gathered weights behind
    model.load_state_dict(other.state_dict())
    assert LLAMA.loss(model, 0).item() == pytest.approx(LLAMA.loss(other.to(DEVICE), 0).item(), abs=1e-6)
    with pytest.raises(pw.PolicyError, match="lacks"):
        model.load_state_dict({})


@on_ranks(*SHARDED)
def test_weights_are_really_sharded(backend, tmp_path):
    model = pw.wrap_model(LLAMA.build(), "fp32_master", backend)
    LLAMA.loss(model, 0).backward()
    shards, total = runtime_of(model).shards(), sum(p.numel() for p in LLAMA.build().parameters())
    assert (
        sum(len(s.local) for s in shards)
        == sum(len(s.grad) for s in shards if s.grad is not None)
        < 0.52 * total
    )
    with pytest.raises(pw.PolicyError, match="export"):
        model.save_pretrained(tmp_path)


@on_ranks()
def test_misuse_is_refused(backend):
    inner = SMALL.build()
    model = pw.wrap_model(inner, "fp32_master", backend)
    for misuse, message in [
        (lambda: pw.wrap_model(model, "fp32", backend), "already wrapped"),
        (lambda: pw.wrap_model(inner, "fp32", backend), "already wrapped"),
        (lambda: pw.describe(SMALL.build()), "result of wrap_model"),
        (lambda: model.half(), "policy decides"),
        (lambda: pw.wrap_model(nn.Embedding(2, 2, sparse=True), "fp32", backend), "sparse=False"),
        (lambda: pw.wrap_model(nn.LazyLinear(2), "fp32", backend), "lazy"),
    ]:
        with pytest.raises(pw.PolicyError, match=message):
            misuse()


@on_ranks(*DISTRIBUTED)
def test_ranks_that_disagree_all_raise(backend):
    with pytest.raises(
        pw.PolicyError, match="policy.compute_dtype is float32 on rank 0, but bfloat16 on rank 1"
    ):
        pw.wrap_model(llama(), ["fp32", "fp32_master"][rank()], backend)
    with pytest.raises(pw.PolicyError, match="neither a preset nor a file"):
        pw.wrap_model(llama(), ["fp32", "fp33"][rank()], backend)
    with pytest.raises(pw.PolicyError, match=r"w is trainable float32 \[1\] on rank 0"):
        pw.wrap_model(Dot([1.0] * (rank() + 1)), "fp32", backend)


@on_ranks(*DISTRIBUTED)
def test_parallel_models_are_refused(backend):
    mesh = init_device_mesh(DEVICE.type, (2,))
    split = parallelize_module(nn.Sequential(nn.Linear(4, 4)).to(DEVICE), mesh, {"0": ColwiseParallel()})
    with pytest.raises(pw.PolicyError, match="tensor-parallel"):
        pw.wrap_model(split, "fp32", backend)
    with pytest.raises(pw.PolicyError, match="already a DistributedDataParallel"):
        pw.wrap_model(nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(DEVICE)), "fp32", backend)


@on_ranks()
def test_a_frozen_model_passes_gradients_through(backend):
    model, x = pw.wrap_model(Dot([2.0, 3.0]).requires_grad_(False), "fp32_master", backend), tensor([1, 1])
    model(x.requires_grad_()).backward()
    assert x.grad.tolist() == [2, 3]


@on_ranks("single", "ddp")
def test_a_dropped_model_is_freed(backend):
    model = pw.wrap_model(SMALL.build(), "fp32_master", backend)
    SMALL.loss(model, 0).backward()
    weight = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert weight() is None


@on_ranks("single")
def test_16_bit_weights_rounded_to_nearest_warn():
    with pytest.warns(PrecisionWarning, match="bf16_sr"):
        pw.wrap_model(Dot([1.0]), "bf16_pure")


def test_a_lone_process_needs_no_launcher():
    script = """if True:
        import torch, precisionwrap as pw
        for backend in ("auto", "ddp", "fsdp1", "fsdp2"):
            model = pw.wrap_model(torch.nn.Linear(2, 1), "fp32_master", backend)
            assert torch.distributed.is_initialized() == (backend != "auto")
            model(torch.ones(2, device=next(model.parameters()).device)).sum().backward()
            assert pw.full_grads(model)["weight"].tolist() == [[1, 1]]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@on_ranks("single")
def test_describe_counts_a_sum_over_micro_batches():
    *_, alone, summed = pw.describe(pw.wrap_model(Dot([1.0] * 8), "bf16_master24")).splitlines()
    assert "9.0 bytes" in alone and summed.startswith("with several micro-batches a step: 13.0 bytes")
    assert "several micro-batches" not in pw.describe(pw.wrap_model(Dot([1.0] * 8), "bf16_sr"))


@on_ranks("ddp", "fsdp2")
def test_two_models_cannot_share_a_trainable_weight(backend):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    pw.wrap_model(first, "fp32", backend)
    with pytest.raises(pw.PolicyError, match="already wrapped"):
        pw.wrap_model(second, "fp32", backend)
