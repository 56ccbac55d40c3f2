"""Packed rows without `context`: the dense mask's results, without the dense mask."""

import copy
from unittest import mock

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import precisionwrap as pw
from precisionwrap.context import pieces
from tests.architectures import tiny_causal_lm
from tests.context.cases import batch, errors, saved_bytes, split, tiny
from tests.helpers import DEVICE, DISTRIBUTED, on_ranks

MODELS = {
    "sdpa": tiny,
    "window": lambda: tiny(tf.MistralConfig, sliding_window=5),
    "eager with sinks": lambda: tiny(tf.GptOssConfig, sliding_window=5, num_local_experts=4),
    "chunks": lambda: tiny(
        tf.Llama4TextConfig, attention_chunk_size=4, intermediate_size_mlp=32, num_local_experts=2
    ),
    "reads the mask itself": lambda: tiny_causal_lm("doge"),
    "mask by position": lambda: tiny_causal_lm("gpt2"),
}


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradient_are_those_of_the_dense_mask(name, checkpointing):
    model = MODELS[name]()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    assert max(errors(split(model, "single", 1), model, "packed")) < 1e-5


class CheckpointedWhole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.language_model = tiny()

    def forward(self, **inputs):
        return checkpoint(self.language_model, **inputs, use_reentrant=False)


def test_a_checkpoint_around_the_whole_model_recomputes_the_same_pieces():
    model = CheckpointedWhole()
    assert max(errors(split(model, "single", 1), model, "packed")) < 1e-5


@on_ranks(*DISTRIBUTED)
def test_no_backend_makes_the_mask_dense(backend):
    model = tiny()
    with mock.patch("precisionwrap.context.masks.dense_mask", side_effect=AssertionError):
        assert max(errors(split(model, backend, 1), model, "packed")) < 1e-5


def test_packing_saves_little_more_than_one_long_example():
    wrapped = split(tiny(), "single", 1)
    packed, plain = (saved_bytes(wrapped, batch(kind, length=1024, rows=1)) for kind in ("packed", "plain"))
    assert packed < 1.1 * plain


def test_attention_weights_are_whole_when_asked_for():
    model, inputs = tiny(attention="eager"), batch("packed")
    got = split(model, "single", 1)(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(got, model.to(DEVICE)(**inputs, output_attentions=True).attentions)
    assert got[0].shape[2:] == (37, 37)


def test_a_model_that_is_not_wrapped_gets_transformers_own_mask():
    model, masks = tiny().to(DEVICE), []
    wrapped = split(model, "single", 1)
    for each in (model, wrapped):
        each.model.layers[0].register_forward_pre_hook(
            lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True
        )
        each(**batch("packed"))
    assert type(masks[0]) is torch.Tensor is not type(masks[1])
    assert torch.equal(masks[0], masks[1])


@pytest.mark.slow
def test_a_block_compiles_whole_and_once_for_any_documents():
    torch.compiler.reset()
    model = tiny()
    inner = copy.deepcopy(model)
    for block in inner.model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    wrapped = pw.wrap_model(inner, "fp32")
    assert max(errors(wrapped, model, "packed")) < 1e-5
    inputs = batch("packed")
    inputs["position_ids"] = inputs["position_ids"].flip(0).contiguous()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(wrapped(**inputs).loss, model.to(DEVICE)(**inputs).loss)


@st.composite
def ranges(draw, length=12):
    """Each query's keys: mostly a document's or a window's, and sometimes any."""
    first, stop = [], []
    for query in range(length):
        goes_on = (first[-1] if first and first[-1] <= query else query, query + 1)
        anywhere = st.tuples(st.integers(0, length), st.integers(0, length)).map(sorted)
        usual = st.sampled_from(
            [goes_on, goes_on, (query, query + 1), (max(0, query - 2), query + 1), (0, 4)]
        )
        start, end = draw(st.one_of(usual, usual, anywhere))
        first.append(start)
        stop.append(end)
    return first, stop


@given(st.lists(ranges(), min_size=1, max_size=2))
def test_pieces_equal_the_dense_mask_for_any_ranges_of_keys(rows):
    first, stop = torch.tensor(rows, device=DEVICE).unbind(1)
    torch.manual_seed(0)
    inputs = [torch.randn(len(rows), heads, 12, 8, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
    module = pieces.Altered(torch.nn.Module(), num_key_value_groups=2)
    keys = torch.arange(12, device=DEVICE)
    dense = ((first[..., None] <= keys) & (keys < stop[..., None]))[:, None]
    expected = sdpa_attention_forward(module, *inputs, dense)[0]
    with mock.patch.object(pieces, "TILE", 3):
        got = pieces.Pieces(first, stop, is_eager=False).attend(sdpa_attention_forward, module, *inputs)
    torch.testing.assert_close(got, expected)
    if dense.any():
        grads = [torch.autograd.grad(output.square().sum(), inputs) for output in (got, expected)]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
