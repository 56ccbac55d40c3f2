"""`policy.reproducible=true` in the recipes. scripts/sweeps/layouts.py runs more policies and layouts."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import precisionwrap as pw
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import runtime_of
from recipes.data.batches import Collator
from recipes.data.tokens import Tokens
from recipes.training import fingerprint
from recipes.training.reproducible import product_switches
from tests.helpers import DISTRIBUTED, gathered
from tests.recipes import reference
from tests.recipes.conftest import PAIRS, write_pairs
from tests.recipes.layouts import record, resuming, run_on
from tests.recipes.reference import PLAIN, STEPS, assert_follows
from tests.recipes.runs import run

ONE_STEP = "policy.reproducible=true max_steps=1 sample_tokens=0 dataset.held_out=0"


def test_the_layout_changes_no_bit_even_in_the_middle_of_a_run(ranks, tmp_path, base):
    # 45 rows: two whole steps, and one whose last three micro-batches are empty.
    arguments = f"{base} policy=bf16_sr batch_size=3 +model.config.attention_dropout=0.2"

    def on(size, name, more=""):
        return run_on(ranks(size), size, tmp_path, name, f"{arguments} {more}")

    one, two, three = on(1, "one"), on(2, "two", "backend=ddp"), on(3, "three", "backend=fsdp2")
    resumed, parted = on(1, "resumed", resuming(three)), on(1, "parted", f"{resuming(three)} grad_accum=2")
    assert record(two) == record(three) == record(resumed) == record(one)
    assert len(set(one.column("fingerprint"))) == 3
    assert "nproc x grad_accum was 6, and is now 2" in parted.output and "will differ" not in resumed.output


@contextlib.contextmanager
def switched(owner, name, value):
    """torch's switches are no real attributes, so monkeypatch cannot put them back."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def test_a_resumed_run_says_when_products_are_computed_otherwise(tmp_path, base):
    arguments = f"{base} {ONE_STEP} policy=fp32 resume=true"
    assert run(tmp_path, arguments).error is None
    backend = torch.backends.cuda if torch.accelerator.is_available() else torch.backends.mkldnn
    with switched(backend.matmul, "fp32_precision", "tf32"):
        assert "fp32 products was none, and is now tf32" in run(tmp_path, f"{arguments} max_steps=2").output


@pytest.mark.parametrize(
    "switch",
    [
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    ],
)
def test_the_switches_of_cublas_are_recorded(switch):
    before = product_switches(torch.device("cuda"))
    with switched(torch.backends.cuda.matmul, switch, not before[switch]):
        assert product_switches(torch.device("cuda")) == before | {switch: not before[switch]}


def test_a_mixture_resumes_bit_for_bit_on_other_ranks(ranks, tmp_path, base, data):
    other = write_pairs(tmp_path / "other.jsonl", [(answer, question) for question, answer in PAIRS[:12]])
    arguments = f"{base} batch_size=2 max_steps=3 dataset.path=[{data},{other}] dataset.weights=[1,2]"
    two = run_on(ranks(2), 2, tmp_path, "two", f"{arguments} backend=fsdp2")
    resumed = run_on(ranks(1), 1, tmp_path, "resumed", f"{arguments} {resuming(two)}")
    assert record(resumed) == record(two)
    changed = run(tmp_path / "changed", f"{arguments} {resuming(two)} dataset.weights=[1,3]")
    assert "dataset.weights has changed" in changed.error


def test_it_still_follows_plain_torch(tmp_path, base, pretrained):
    done = run(tmp_path, f"{base} {PLAIN} policy.reproducible=true batch_size=2 grad_accum=2")
    assert_follows(done, reference.train(pretrained, STEPS))


@pytest.mark.parametrize("rows", [1, 7, 12])
def test_a_micro_batch_depends_only_on_its_number(rows):
    rows = [[Tokens(np.full(2 + n % 5, n), np.arange(2 + n % 5) > 0)] for n in range(rows)]

    def in_order(size):
        worlds = [Group(torch.device("cpu"), rank, size) for rank in range(size)]
        shares = [Collator(0, world, 2).share_by_number(rows, 6) for world in worlds]
        return [
            (b.inputs["input_ids"].tolist(), b.weight) for turn in zip(*shares, strict=True) for b in turn
        ]

    assert in_order(1) == in_order(2) == in_order(3) == in_order(6)
    assert sum(weight for _, weight in in_order(1)) == sum(row[0].is_target.sum() for row in rows)


def fingerprints(backend):
    """Of a model as it is, with one hidden bit flipped, and with two rows swapped."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(7, 5), nn.LayerNorm(5), nn.Linear(5, 1))
    whole = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    model, found = pw.wrap_model(plain, "bf16_master24", backend), []
    first = runtime_of(model).shards()[0]

    def note():
        found.append(
            fingerprint.combine(gathered(fingerprint.Fingerprint(model, first.local.device).part().item()))
        )

    with mock.patch.object(fingerprint, "CHUNK", 8):
        note()
        if first.start <= 30 < first.stop:
            first.hidden[30 - first.start] ^= 1
        note()
        model.load_state_dict(whole | {"0.weight": whole["0.weight"][[1, 0, 2, 3, 4]]})
        note()
    return found


def test_the_fingerprint_sees_every_bit_and_no_layout(ranks):
    (expected,) = ranks(1)(fingerprints, "single")
    assert len(set(expected)) == 3
    for backend in DISTRIBUTED:
        assert ranks(3)(fingerprints, backend) == [expected] * 3


def test_training_has_one_thread_and_deterministic_kernels(tmp_path, base, monkeypatch):
    own, seen = LlamaMLP.forward, set()

    def forward(self, hidden):
        if torch.is_grad_enabled():
            seen.add((torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))
        return own(self, hidden)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    torch.set_num_threads(2)
    try:
        assert run(tmp_path, f"{base} {ONE_STEP}").error is None
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert seen == {(2 if torch.accelerator.is_available() else 1, True)}


def counts_its_calls(module, hidden):
    module.calls += module.training
    return hidden


def has_no_deterministic_kernel(module, hidden):
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    return hidden


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (counts_its_calls, "training changes model.layers.*.mlp.calls"),
        (has_no_deterministic_kernel, "put_ does not have a deterministic implementation. Try"),
    ],
)
def test_a_model_that_cannot_keep_the_promise_is_refused(tmp_path, base, monkeypatch, extra, message):
    own_init, own_forward = LlamaMLP.__init__, LlamaMLP.forward

    def init(self, config):
        own_init(self, config)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    monkeypatch.setattr(LlamaMLP, "__init__", init)
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: own_forward(self, extra(self, hidden)))
    assert message in run(tmp_path, f"{base} {ONE_STEP}").error
