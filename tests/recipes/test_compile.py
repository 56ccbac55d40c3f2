"""Compiled blocks. Inductor is slow, so scripts/sweeps/compile.py runs it on the other settings and backends."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.recipes import reference
from tests.recipes.reference import PLAIN, STEPS, assert_follows
from tests.recipes.runs import run

ONE_STEP = "max_steps=1 sample_tokens=0 dataset.held_out=0"


@pytest.fixture(scope="module")
def expected(pretrained):
    return reference.train(pretrained, STEPS)


@contextlib.contextmanager
def traced():
    """The graphs that are traced. They then run as they are."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    # Not a stance with `force_backend`, which would turn `fullgraph` off.
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=backend)):
        yield graphs


@pytest.mark.parametrize("activations", ["keep", "offload"])
def test_blocks_share_their_graphs(tmp_path, base, expected, activations):
    with traced() as graphs, mock.patch("recipes.model.loading._check_offload"):
        assert_follows(run(tmp_path, f"{base} {PLAIN} compile=true activations={activations}"), expected)
    assert (
        1 <= len(graphs) <= 3
    )  # a first and a dynamic shape, and one for inputs that come back from the host


@pytest.mark.slow
def test_selective_recomputation_through_inductor(tmp_path, base, expected):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    done = run(tmp_path, f"{base} {PLAIN} {ONE_STEP} dataset.held_out=5 compile=true activations=selective")
    assert done.column("grad_norm") == pytest.approx(expected[1][:1], abs=1e-4)
    assert counters["aot_autograd"]["ok"] == 1 and "do not trace whole" not in done.output


def test_a_block_with_a_graph_break_is_still_compiled_and_recomputed(tmp_path, base, expected):
    own, calls = LlamaMLP.forward, []

    @torch.compiler.disable
    def forward(self, hidden):
        calls.append(torch.is_grad_enabled())
        return own(self, hidden)

    with traced() as graphs, mock.patch.object(LlamaMLP, "forward", forward):
        done = run(
            tmp_path, f"{base} {PLAIN} {ONE_STEP} dataset.held_out=5 compile=true activations=selective"
        )
    assert done.column("grad_norm") == pytest.approx(expected[1][:1], abs=1e-4)
    assert graphs and sum(calls) == 2 * 2 and "do not trace whole" in done.output


def test_float8_is_compiled_unless_that_is_turned_off(tmp_path, base):
    float8 = f"{base} {ONE_STEP} policy=fp8 policy.float8.emulate=true activations=recompute"
    with traced() as graphs:
        assert run(tmp_path / "eager", f"{float8} compile=false").error is None
        assert run(tmp_path / "bf16", f"{base} {ONE_STEP}").error is None
        assert not graphs
        assert run(tmp_path / "compiled", float8).error is None
    assert graphs


def compiled_on_ranks(folder, arguments):
    torch.compiler.reset()
    with (
        mock.patch.dict(os.environ, WORLD_SIZE="2"),
        mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager_decomp_partition")),
    ):
        return run(folder, arguments)


@pytest.mark.slow
def test_sharded_blocks_recompute_with_the_dropout_of_their_forward(ranks, tmp_path, base):
    """The reference recomputes nothing. It is compiled too, since eager dropout draws other numbers."""
    arguments = f"{base} {ONE_STEP} policy=fp32 compile=true +model.config.attention_dropout=0.5"
    kept, selective, recomputed = (
        ranks(2)(compiled_on_ranks, tmp_path / activations, f"{arguments} activations={activations}")[0]
        for activations in ("keep", "selective", "recompute")
    )
    for key in ("loss", "grad_norm"):
        assert selective.column(key) == pytest.approx(kept.column(key), rel=1e-5)
        assert recomputed.column(key) == pytest.approx(kept.column(key), rel=1e-5)
