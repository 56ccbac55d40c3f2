"""An untied embedding and head are gathered on their own, unless other code may read their weights."""

import functools
from contextlib import nullcontext

import pytest
import torch
import transformers

import precisionwrap as pw
from precisionwrap.plan.plan import make_plan
from precisionwrap.tools import plan_of
from tests.helpers import DEVICE, assert_identical, on_ranks, rank

SIZES = {"vocab_size": 8192, "hidden_size": 32, "num_hidden_layers": 1}


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(intermediate_size=32, num_attention_heads=2, **SIZES, **options)
    return transformers.LlamaForCausalLM(config)


def own_units(model, **options):
    plan = make_plan(model, pw.Policy(), pw.BackendConfig("fsdp2"), **options)
    return {unit.name for unit in plan.units if unit.name and "layers" not in unit.name}


def test_they_are_units_only_where_nothing_else_reads_their_weights():
    assert own_units(llama()) == {"model.embed_tokens", "lm_head"}
    assert not own_units(llama(tie_word_embeddings=True))
    assert not own_units(llama(), runs_only_own_code=False)
    patched = llama()
    patched.forward = functools.partial(patched.forward)
    assert not own_units(patched)
    hooked = llama()
    hooked.model.layers[0].register_forward_hook(lambda _, args, output: output @ hooked.lm_head.weight.T)
    assert not own_units(hooked)
    # Its forward asks the head's weight for its dtype.
    assert not own_units(
        transformers.MambaForCausalLM(transformers.MambaConfig(tie_word_embeddings=False, **SIZES))
    )


@on_ranks("fsdp1", "fsdp2", policy=["fp32_master", "bf16_lean"])
def test_no_result_changes(backend, policy):
    def train(model, units):
        model = pw.wrap_model(model, policy, backend)
        assert len(plan_of(model).units) == units
        optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
        for tokens in torch.randint(99, (2, 1, 4), generator=torch.Generator().manual_seed(rank())).to(
            DEVICE
        ):
            optimizer.backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict() | {"sample": model.generate(tokens, min_new_tokens=2, max_new_tokens=2)}

    in_the_root = llama()
    in_the_root.forward = functools.partial(in_the_root.forward)
    assert_identical(train(llama(), units=4), train(in_the_root, units=2))


@on_ranks("fsdp1", "fsdp2")
def test_code_that_comes_to_read_the_heads_weight_later_is_told_the_way_out(backend):
    for unused_params in (False, True):
        model = pw.wrap_model(llama(), "fp32", {"name": backend, "unused_params": unused_params})

        def lens(_, args, output, head=model.lm_head):
            torch.nn.functional.linear(output, head.weight)

        model.model.norm.register_forward_hook(lens)
        with (
            nullcontext() if unused_params else pytest.raises(RuntimeError, match="unused_params keeps those")
        ):
            model(input_ids=torch.ones(1, 4, dtype=torch.long))
