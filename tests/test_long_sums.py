"""Long sums are not taken in 16 bits: over micro-batches, over a token's uses, and in a loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, Dot, collectives, distance, on_ranks, rank, world_size

SYNCS = {"last": lambda i: i == 511, "never": lambda i: False, "every other": lambda i: i % 2 == 1}


@pytest.mark.sweep
@on_ranks("single", "ddp", "fsdp1", syncs=SYNCS)
def test_512_micro_batches_lose_nothing(backend, syncs):
    generator = torch.Generator().manual_seed(0)
    signal = torch.randn(512, generator=generator)
    parts = ((signal + 0.1 * torch.randn(512, world_size(), 512, generator=generator)) / 512).bfloat16()
    model = pw.wrap_model(Dot(torch.zeros(512)), "bf16_sr", backend)
    for index, part in enumerate(parts.to(DEVICE)):
        with pw.no_sync(model, not SYNCS[syncs](index)):
            model(part[rank()]).backward()
    got, true = pw.full_grads(model)["w"].double(), parts.double().sum(0).mean(0)
    assert abs(got @ true / (true @ true) - 1) < 0.005 and distance({"w": got}, {"w": true}) < 0.02


@on_ranks("ddp")
def test_16_micro_batches_need_no_more_memory_and_no_sync_sends_nothing(backend):
    model = pw.wrap_model(Dot(torch.zeros(8)), "bf16_sr", backend)
    for _ in range(2):  # DDP rebuilds its buckets in the second
        model.zero_grad()
        model(torch.ones(8, device=DEVICE)).backward()
    sums = runtime_of(model).gradients.micro_batches.sums
    with pw.no_sync(model), collectives() as seen:
        for count in range(2, 40):
            model(torch.ones(8, device=DEVICE)).backward()
            assert bool(sums) == (count > 16) and model.w.grad.unique().item() == count
    assert not seen
    assert "with over 16 micro-batches a step: 12.0 bytes" in pw.describe(model)


TABLES = {
    "small": lambda: nn.Embedding(4, 8),
    "large": lambda: nn.Embedding(5000, 8, padding_idx=2),
    "by frequency": lambda: nn.Embedding(5000, 8, scale_grad_by_freq=True),
    "bag": lambda: nn.EmbeddingBag(5000, 8, padding_idx=2),
    "bounded": lambda: nn.Embedding(5000, 8, max_norm=1.0),
}


@on_ranks("single", table=TABLES)
def test_a_frequent_tokens_gradient_is_summed_in_fp32(table):
    torch.manual_seed(0)
    plain = TABLES[table]().to(DEVICE)
    model = pw.wrap_model(copy.deepcopy(plain), "fp32_master")
    ids = torch.randint(4, (1000, 4), device=DEVICE)
    ids[:100] = torch.randint(len(plain.weight), (100, 4))
    for _ in range(2):
        got, expected = model(ids), plain(ids)
    torch.testing.assert_close(got, expected, rtol=2**-8, atol=2**-7 if table == "bag" else 1e-6)
    (got.sum() + expected.sum()).backward()
    assert distance(pw.full_grads(model), {"weight": plain.weight.grad.cpu()}) < 2**-8


LOSSES = {
    "imported by name": lambda logits, y: cross_entropy(logits, y),
    "module": lambda logits, y: nn.CrossEntropyLoss(label_smoothing=0.1)(logits, y),
    "mse": lambda logits, y: F.mse_loss(input=logits, target=torch.ones_like(logits)),
    "functional": lambda logits, y: -F.log_softmax(logits, -1)[:, 0].mean(),
    "method": lambda logits, y: -logits.log_softmax(-1)[:, 0].mean(),
    "torch": lambda logits, y: -torch.log_softmax(logits, dim=-1)[:, 0].mean(),
}


class WithLoss(nn.Module):
    def __init__(self, loss, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.loss, self.reentrant = nn.Linear(16, 500), LOSSES[loss], reentrant

    def forward(self, x, y):
        logits = self.head(x)
        if self.reentrant is None:
            return self.loss(logits, y), logits
        return checkpoint(self.loss, logits, y, use_reentrant=self.reentrant), logits


def assert_loss_in_fp32(model, loss):
    x, y = torch.randn(8, 16, device=DEVICE), torch.randint(500, (8,), device=DEVICE)
    got, logits = model(x, y)
    assert got.item() == pytest.approx(LOSSES[loss](logits, y).item(), rel=1e-6)
    got.backward()
    assert LOSSES[loss](logits.bfloat16(), y).dtype == torch.bfloat16  # outside forward, torch is as ever


@on_ranks("single", "fsdp2", loss=LOSSES)
def test_a_loss_in_forward_is_computed_in_fp32(backend, loss):
    for reentrant in (None, False, True):
        assert_loss_in_fp32(pw.wrap_model(WithLoss(loss, reentrant), "bf16_sr", backend), loss)


@on_ranks("single", loss=["imported by name", "method", "torch"])
def test_it_is_so_in_compiled_code(loss):
    torch.compiler.reset()
    net = nn.Sequential()
    net.inner = torch.compile(WithLoss(loss), backend="aot_eager", fullgraph=True)
    net.forward = lambda x, y: net.inner(x, y)
    assert_loss_in_fp32(pw.wrap_model(net, "fp32_master"), loss)


def scripted_loss(logits, y):
    return F.cross_entropy(logits, y) + torch.log_softmax(logits, -1).sum() + F.embedding(y, logits).sum()


@on_ranks("single")
def test_torchscript_still_compiles_those_functions():
    pw.wrap_model(nn.Linear(1, 1), "fp32_master")
    logits, y = torch.randn(4, 4), torch.arange(4)
    assert torch.jit.script(scripted_loss)(logits, y) == scripted_loss(logits, y)
