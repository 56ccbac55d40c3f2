"""torchao's float8 recipes and its quantisation-aware training, against torchao in plain torch."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

import precisionwrap as pw
from tests.gradients import language_loss
from tests.helpers import DEVICE, assert_identical, on_ranks, rank, world_size
from tests.zoo import llama


def seeded_llama():
    torch.manual_seed(0)
    return llama(vocab_size=128, intermediate_size=64)


def in_a_block(module, name):
    return isinstance(module, nn.Linear) and name != "lm_head"


def plain_gradients(model):
    """Of the model in bf16, averaged over the ranks' batches in fp32."""
    model, total = model.to(DEVICE), {}
    for param in model.parameters():
        param.data = param.data.bfloat16()
    for seed in range(world_size()):
        model.zero_grad()
        language_loss(model, seed).backward()
        for name, param in model.named_parameters():
            total[name] = total.get(name, 0) + param.grad.float().cpu() / world_size()
    return total


@pytest.mark.sweep
@on_ranks(recipe=["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_a_float8_recipe_has_torchaos_bits(backend, recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(recipe), emulate=True, pad_inner_dim=True
    )
    theirs = convert_to_float8_training(seeded_llama(), module_filter_fn=in_a_block, config=config)
    policy = pw.load_policy("fp8", float8={"recipe": recipe, "emulate": True}, keep_fp32={"norms": False})
    with torch._inductor.config.patch(emulate_precision_casts=False):
        model = pw.wrap_model(seeded_llama(), policy, backend)
        assert torch._inductor.config.emulate_precision_casts == (recipe != "tensorwise")
    language_loss(model, rank()).backward()
    assert_identical(pw.full_grads(model), plain_gradients(theirs))
    assert f"float8 ({recipe}, emulated) runs 14 of 15" in pw.describe(model)


def prepared_for_int4():
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model = seeded_llama()
    int4 = IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantize_(model, QATConfig(weight_config=int4, step="prepare"), filter_fn=in_a_block)
    return model


@pytest.mark.sweep
@on_ranks()
def test_quantisation_aware_training_has_torchaos_bits_and_exports_plain_weights(backend, tmp_path):
    model = pw.wrap_model(
        prepared_for_int4(), pw.load_policy("fp32_master", keep_fp32={"norms": False}), backend
    )
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
    optimizer.backward(language_loss(model, rank()))
    gradients = pw.full_grads(model)
    assert_identical(gradients, plain_gradients(prepared_for_int4()))
    assert not torch.equal(gradients["lm_head.weight"], plain_gradients(seeded_llama())["lm_head.weight"])

    optimizer.step()
    pw.export(model, tmp_path / "model")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_identical(exported.state_dict(), pw.full_state_dict(model))
