"""What `wrap_model` refuses to split. The probe needs no other rank, so most of this goes through `preview`."""

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import precisionwrap as pw
from precisionwrap.tools import preview
from tests.architectures import tiny_causal_lm
from tests.context.cases import batch, split, tiny
from tests.helpers import DEVICE, assert_identical, on_ranks


def plan(model, context=2, policy="fp32", ranks=None):
    return preview(model, policy, pw.BackendConfig("fsdp2", context=context), ranks or context)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mamba", "attention interface"),
        ("lfm2", "tokens also mix outside attention"),
        ("llama4_text", "number the tokens by themselves"),
        ("bart", "loss without transformers' loss_function"),
        ("bloom", "computes with its mask outside"),
    ],
)
def test_an_architecture_that_would_be_wrong_is_refused(model_type, cause):
    with pytest.raises(pw.PolicyError, match=f"backend.context is 2, but .*{cause}.*context=1"):
        plan(tiny_causal_lm(model_type))


def after_the_mlp(change):
    model = tiny()
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: change(output))
    return model


class WithZLoss(tf.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.loss = output.loss + 1e-6 * output.logits.logsumexp(-1).square().mean()
        return output


def with_a_loss_that_shifts_by_itself():
    model = tiny()
    model.loss_function = lambda logits, labels, **_: nn.functional.cross_entropy(
        logits[:, :-1].mT, labels[:, 1:]
    )
    return model


TABLE = torch.randn(100, 32, generator=torch.Generator().manual_seed(0))
PREFIX = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
ACTIVATED = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[99])
CHANGED_LLAMAS = {
    "mix outside attention": lambda: after_the_mlp(lambda output: output + 0 * output.roll(1, 1)),
    "something else from a slice|would differ": lambda: after_the_mlp(
        lambda out: out + TABLE[: out.shape[1]]
    ),
    "reads the logits outside": lambda: WithZLoss(tiny().config),
    "loss would differ": with_a_loss_that_shifts_by_itself,
    "prefix tuning": lambda: peft.get_peft_model(tiny(), PREFIX),
    "alora_invocation_tokens": lambda: peft.get_peft_model(tiny(), ACTIVATED),
    "attention dropout of 0.1": lambda: tiny(attention_dropout=0.1).eval(),
    "one of transformers' models, and holds 0": lambda: nn.Linear(2, 2),
    "one of transformers' models, and holds 2": lambda: nn.ModuleList([tiny(), tiny()]),
}


@pytest.mark.parametrize("cause", CHANGED_LLAMAS)
def test_it_is_the_model_that_is_tested_and_not_its_name(cause):
    with pytest.raises(pw.PolicyError, match=cause):
        plan(CHANGED_LLAMAS[cause]())


def test_settings_that_cannot_be_split_are_refused():
    with pytest.raises(pw.PolicyError, match="only 4 query heads"):
        plan(tiny(), context=8)
    with pytest.raises(pw.PolicyError, match="this job has 3 ranks. Start a multiple of 2"):
        plan(tiny(), ranks=3)
    with pytest.raises(pw.PolicyError, match="reproducible"):
        plan(tiny(), policy=pw.load_policy("fp32", reproducible=True))
    with pytest.raises(pw.PolicyError, match="backend.context"):
        pw.BackendConfig(context=0)
    with pytest.raises(pw.PolicyError, match="this job has 1 rank"):
        pw.wrap_model(tiny(), "fp32", pw.BackendConfig(context=2))


def test_the_probe_leaves_the_model_and_the_random_state_alone():
    model = tiny(
        tf.Starcoder2Config, residual_dropout=0.5, attention_dropout=0.0, eos_token_id=1, bos_token_id=1
    ).eval()
    params, state = list(model.parameters()), torch.get_rng_state()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert "the data is split over 2 such groups" in plan(model, ranks=4)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(now is then for now, then in zip(model.parameters(), params, strict=True))
    assert_identical(model.state_dict(), before)
    assert not any(
        module.training or module._forward_pre_hooks or "forward" in vars(module)
        for module in model.modules()
    )


def test_the_model_keeps_nothing_that_it_computed_from_the_stand_ins():
    def scale_by_a_cached_weight(norm, args, output):
        if not hasattr(norm, "scale"):
            norm.scale = norm.weight.detach().mean()
        return output * norm.scale

    model = tiny()
    model.model.norm.register_forward_hook(scale_by_a_cached_weight)
    plan(model)
    assert torch.equal(model.to(DEVICE)(**batch()).loss, tiny().to(DEVICE)(**batch()).loss)


def test_a_model_too_large_for_memory_is_probed_on_the_meta_device():
    with torch.device("meta"):
        sizes = {
            "hidden_size": 2**16,
            "intermediate_size": 2**18,
            "num_attention_heads": 512,
            "head_dim": 128,
        }
        model = tiny(**sizes, num_hidden_layers=1, dtype=torch.bfloat16)
    assert "8 ranks share each sequence" in plan(model, context=8)


@on_ranks("fsdp2")
def test_a_refusal_comes_on_every_rank_with_the_model_untouched(backend):
    model = after_the_mlp(lambda output: output.cumsum(1))
    with pytest.raises(pw.PolicyError, match="mix outside attention"):
        pw.wrap_model(model, "fp32", pw.BackendConfig(backend, context=2))
    assert split(model, backend, 1)(**batch()).loss.isfinite()
