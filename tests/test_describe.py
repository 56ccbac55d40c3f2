"""What `describe` counts is what training really holds."""

import gc
import re
import time

import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.backends.observe import local_of
from precisionwrap.describe import preview
from tests.helpers import DEVICE, assert_identical, on_ranks

MIB = 2**20
WAITING = r"wait for their update: up to ([\d.]+) MiB"


def network():
    blocks = [nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512)) for _ in range(4)]
    blocks[1].requires_grad_(False)
    return nn.Sequential(nn.Linear(128, 512), *blocks)


def said(table, pattern):
    return float(re.search(pattern, table)[1])


def held_mib():
    """Of all tensors that have been made since `gc.freeze()`, and of their gradients."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [local_of(tensor).untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / MIB


def sgd(params):
    return torch.optim.SGD(params, momentum=0.9)


# The policy, the optimizer, the dtype of an average, and the micro-batches in a step.
RUNS = [
    (pw.load_policy("fp32_master"), torch.optim.Adafactor, "float32", 1),
    (pw.load_policy("bf16_master24"), torch.optim.AdamW, None, 2),
    (pw.load_policy("bf16_sr"), sgd, "bfloat16", 1),
    (pw.load_policy("bf16_sr", reproducible=True), torch.optim.Adagrad, None, 1),
    (pw.load_policy("bf16_lean"), torch.optim.AdamW, None, 2),
    (pw.load_policy("bf16_lean"), torch.optim.AdamW, None, 1),
]


def compare_with_a_step(backend, policy, make_optimizer, average, micro_batches):
    model = pw.wrap_model(network(), policy, backend)
    optimizer = pw.wrap_optimizer(make_optimizer([p for p in model.parameters() if p.requires_grad]), model)
    ema = average and pw.Ema(model, dtype=average)
    table, held = pw.describe(model), 0
    for step in range(2):
        optimizer.zero_grad()
        for index in range(micro_batches):
            with pw.no_sync(model, enabled=index < micro_batches - 1):
                optimizer.backward(model(torch.randn(2, 128)).sum(), average=False)
            if step:
                time.sleep(0.1 if backend == "ddp" else 0)  # a thread of gloo's lets go of what it has sent
                held = max(held, held_mib())
        optimizer.step()
    totals = [float(total) for total in re.findall(r"(?m)^(?!with over).* ([\d.]+) MiB per rank", table)]
    total = totals[0 if micro_batches == 1 else -1]
    waiting = said(table, WAITING) if policy.update_in_backward and micro_batches == 1 else 0
    assert total - 0.1 < held < total + waiting + 0.1, (held, table)
    assert ("and average (" in table) == bool(ema)


@pytest.mark.sweep
@on_ranks()
def test_it_counts_the_bytes_that_a_step_holds(backend):
    # No Python object holds DDP's buckets once the gradients are gone.
    for run in RUNS[:-1] if backend == "ddp" else RUNS:
        gc.collect()
        gc.freeze()
        try:
            compare_with_a_step(backend, *run)
        finally:
            gc.unfreeze()


@on_ranks("fsdp1", "fsdp2", shard=["zero2", "zero3"])
def test_it_counts_the_weights_that_are_gathered(backend, shard):
    model = pw.wrap_model(network(), "fp32_master", pw.BackendConfig(backend, shard))
    weights, sizes = [], []

    def measure(*_):
        sizes.append([storage.nbytes() for storage in {w.data_ptr(): w for w in weights}.values()])

    def note(module, args):
        weights.extend(tensor.untyped_storage() for tensor in (module.weight, module.bias))
        measure()

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(note)
            module.register_forward_hook(lambda _, args, out: out.register_hook(measure) and None)
    model(torch.randn(2, 128).to(DEVICE)).sum().backward()
    table = pw.describe(model)
    assert said(table, r"largest gathered unit: ([\d.]+) MiB") == round(max(map(max, sizes)) / MIB, 1)
    unseen = said(table, r"at once: about ([\d.]+) MiB") - max(map(sum, sizes)) / MIB
    # FSDP2 gathers the next unit into a buffer of its own, which no module shows.
    assert unseen == pytest.approx(0.5 if (backend, shard) == ("fsdp2", "zero3") else 0, abs=0.06)


def test_it_says_what_update_in_backward_leaves_in_memory():
    table = preview(network(), "bf16_lean", "single", 1)
    waiting = 2 * (128 * 512 + 2 * 512 * 512) / MIB  # the root's, and those of two blocks
    assert said(table, WAITING) == pytest.approx(waiting, abs=0.06)
    table = preview(network(), "bf16_lean", "ddp", 2)
    assert "gradients (1.5)" in table and "the buckets keep all the gradients'" in table


def test_a_stock_optimizer_is_counted_once_it_has_stepped():
    model = pw.wrap_model(nn.Linear(8, 8), "fp32")
    optimizer = sgd(model.parameters())
    assert "weights (4.0), gradients (4.0) and AdamW state (8.0): 16.0 bytes" in pw.describe(model)
    optimizer.step()
    assert "SGD state (4.0): 12.0 bytes" in pw.describe(model)


def test_an_unknown_optimizer_is_measured_and_never_stepped():
    class Around(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.state = inner, inner.state

        def step(self):
            self.inner.step()

    model = pw.wrap_model(nn.Linear(8, 8), "fp32")
    optimizer = pw.wrap_optimizer(Around(sgd(model.parameters())), model)
    optimizer.backward(model(torch.ones(8)).sum())
    optimizer.step()
    before = pw.full_state_dict(model)
    assert "Around state (4.0)" in pw.describe(model)
    assert_identical(pw.full_state_dict(model), before)


def test_it_says_how_gradients_are_added_and_bounded():
    table = preview(nn.Linear(8, 8), pw.load_policy("bf16_lean", reproducible=True), "single", 1)
    assert "added in float32, in the order of their micro-batches, each bounded by 2 times its" in table
    assert "not clipped" not in table
    assert "not clipped" in preview(nn.Linear(8, 8), pw.Policy(clip={"max_norm": None}), "single", 1)


def test_torchs_switches_for_products_are_shown(monkeypatch, request):
    def switch(owner, name, value):
        before = getattr(owner, name)
        request.addfinalizer(lambda: setattr(owner, name, before))
        setattr(owner, name, value)

    def products(policy, device):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device))
        lines = preview(torch.nn.Linear(2, 2), policy, "ddp", 2).splitlines()
        return [line.removeprefix("products: ") for line in lines if line.startswith("products: ")]

    defaults = "float32 matmuls in float32, float32 convolutions in TF32"
    assert products("fp32", "cpu") == [] and products("fp32", "cuda") == [defaults]
    assert products("bf16_sr", "cuda") == [f"{defaults}; bfloat16 matmuls may add partial sums in bfloat16"]

    switch(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    switch(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    switch(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    assert products("fp32_master", "cuda") == [
        "float32 matmuls in TF32, float32 convolutions in TF32; bfloat16 matmuls add in float32"
    ]
    assert products("fp32", "cpu") == ["float32 matmuls in bf16, where the processor has it"]
