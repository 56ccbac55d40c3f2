"""What dtype each thing really has, seen from inside the model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRMSNorm

import precisionwrap as pw
from tests.helpers import DEVICE, assert_identical, distance, on_ranks, rank, tensor
from tests.zoo import LLAMA, ids, llama, reference_grads

F32, BF16 = torch.float32, torch.bfloat16


class Lambda(nn.Module):
    """Not a leaf, so its own inputs are never cast."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.filler = function, nn.Identity()
        for name, member in members.items():
            (self.register_buffer if type(member) is torch.Tensor else self.__setattr__)(name, member)

    def forward(self, *args):
        return self.function(self, *args)


def observe(model):
    seen = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(
                lambda m, _, out, name=name: seen.update({name: (m.weight.dtype, out.dtype)})
            )
    return seen


@on_ranks(policy=["fp32_master", "bf16_sr"])
def test_dtypes_in_storage_and_compute(backend, policy):
    model = llama().half()
    seen = observe(model)
    keep = {"names": ["lm_head", "*.embed_tokens"]}
    model = pw.wrap_model(model, pw.load_policy(policy, keep_fp32=keep), backend)
    assert model(ids()).logits.dtype == F32
    assert seen["model.layers.1.mlp.up_proj"] == (BF16, BF16)
    assert seen["model.layers.1.input_layernorm"] == seen["model.embed_tokens"] == (F32, BF16)
    assert seen["lm_head"] == (F32, F32)
    stored = pw.full_state_dict(model)
    assert stored["model.layers.1.mlp.up_proj.weight"].dtype == pw.load_policy(policy).param_dtype
    assert stored["model.norm.weight"].dtype == stored["lm_head.weight"].dtype == F32


@on_ranks()
def test_kept_modules_leave_autocast(backend):
    model = llama()
    seen = observe(model)
    policy = pw.load_policy("bf16_autocast", keep_fp32={"names": ["*.0.mlp"]}, output_dtype=None)
    assert pw.wrap_model(model, policy, backend)(ids()).logits.dtype == BF16
    assert (seen["model.layers.0.mlp.up_proj"], seen["model.layers.1.mlp.up_proj"]) == (
        (F32, F32),
        (F32, BF16),
    )


@on_ranks()
def test_a_weight_is_cast_once_a_forward(backend):
    def twice(self, x):
        assert self.inner.weight is self.inner.weight
        return self.inner(x).sum() + self.inner(x / 256).sum()

    model = pw.wrap_model(Lambda(twice, inner=nn.Linear(1, 1, bias=False)), "fp32_master", backend)
    model(tensor([256.0])).backward()
    assert pw.full_grads(model)["inner.weight"].item() == 256  # 257 if the two uses met in fp32


@on_ranks()
def test_rotary_frequencies_keep_their_bits(backend):
    angles = Lambda(lambda self, at: at * self.inv_freq, inv_freq=torch.tensor([0.1]), head=nn.Linear(2, 2))
    model = pw.wrap_model(angles, "bf16_sr", backend)
    assert model(tensor([4095], torch.long)).item() == 409.5
    assert model.inv_freq.dtype == F32


@on_ranks()
def test_timesteps_and_float_labels_keep_their_bits(backend):
    seen = []

    def block(self, x, t, label):
        seen.append((t.dtype, t.item(), label.item()))
        return self.linear(x)

    blocks = nn.ModuleList(Lambda(block, linear=nn.Linear(2, 2)) for _ in range(2))
    root = Lambda(lambda self, x, *rest: self.blocks[1](self.blocks[0](x, *rest), *rest), blocks=blocks)
    pw.wrap_model(root, "fp32_master", backend)(tensor([1, 1]), tensor(998.39), tensor(257.0))
    assert seen == [(F32, tensor(998.39).item(), 257.0)] * 2


@on_ranks()
def test_a_buffer_that_meets_a_cast_activation(backend):
    def build():
        linear = nn.Linear(1, 3, bias=False)
        nn.init.ones_(linear.weight)
        smooth = Lambda(
            lambda self, x: F.conv1d(x[None], self.kernel), kernel=torch.tensor([[[0.25, 0.5, 0.25]]])
        )
        return nn.Sequential(linear, smooth)

    with pytest.raises(RuntimeError, match=r"(?s)met in 1 \(Lambda\).*autocast.*buffer_dtype.*keep_fp32"):
        pw.wrap_model(build(), "fp32_master", backend)(tensor([1.0]))
    for way_out in ({"buffer_dtype": BF16}, {"autocast": BF16}, {"keep_fp32": {"names": ["1"]}}):
        assert pw.wrap_model(build(), pw.Policy(**way_out), backend)(tensor([1.0])).item() == 1.0


@on_ranks()
def test_other_errors_are_left_alone(backend):
    with pytest.raises(RuntimeError) as caught:
        pw.wrap_model(nn.Linear(2, 2), "fp32_master", backend)(tensor([1, 2, 3]))
    assert "precisionwrap" not in str(caught.value)


@on_ranks()
def test_a_custom_norm_returns_its_callers_dtype(backend):
    model = pw.wrap_model(LlamaRMSNorm(2), pw.Policy(output_dtype=None), backend)
    output = model(tensor([3, 4], BF16))
    assert (output.dtype, output.tolist()) == (BF16, [0.84765625, 1.1328125])
    assert pw.full_state_dict(model)["weight"].dtype == model(tensor([3, 4])).dtype == F32


@on_ranks()
def test_a_pretrained_models_norms_stay_kept_after_a_change_of_mode(backend, tmp_path):
    pw.export(pw.wrap_model(llama(), "fp32", backend), tmp_path)
    model = LlamaForCausalLM.from_pretrained(tmp_path)
    seen = observe(model)
    pw.wrap_model(model, "fp32_master", backend).train().eval()(ids())
    assert seen["model.norm"] == (F32, BF16)


@on_ranks()
def test_a_parametrised_leaf_has_its_inputs_cast(backend):
    model = pw.wrap_model(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "fp32_master", backend)
    model(tensor([1, 2])).sum().backward()
    assert pw.full_grads(model)["bias"].tolist() == [1, 1]


@on_ranks("ddp", "fsdp1", "fsdp2")
def test_running_statistics_are_per_rank_and_rank_0s_are_saved(backend):
    model = pw.wrap_model(nn.BatchNorm1d(1, momentum=0.5), "bf16_sr", backend)
    for _ in range(2):
        model(tensor([[4.0], [4.0]]) * (rank() + 1)).sum().backward()
    assert model.running_mean.item() == 3 * (rank() + 1)
    saved = pw.full_state_dict(model)
    assert (saved["running_mean"].item(), saved["num_batches_tracked"].dtype) == (3, torch.long)


@on_ranks()
def test_lora_keeps_a_bf16_base_beside_fp32_adapters(backend):
    def lora(self, x):
        return (self.w(x) + self.b(self.a(x))).sum()

    layers = {name: nn.Linear(1, 1, bias=False) for name in "wab"}
    for name, value in zip("wab", (1, 1, 0), strict=True):
        nn.init.constant_(layers[name].weight, value)
    layers["w"].bfloat16().requires_grad_(False)
    model = pw.wrap_model(Lambda(lora, **layers), "fp32_master", backend)
    output = model(tensor([2.0]))
    output.backward()
    assert output.item() == 2
    assert {name: grad.item() for name, grad in pw.full_grads(model).items()} == {
        "a.weight": 0,
        "b.weight": 2,
    }
    assert [weight.dtype for weight in pw.full_state_dict(model).values()] == [BF16, F32, F32]


@on_ranks()
def test_a_quantised_weight_is_left_alone(backend):
    packed = nn.Parameter(torch.tensor([3, 5], dtype=torch.int8), requires_grad=False)
    root = Lambda(lambda self, x: self.head(x * self.packed).sum(), packed=packed, head=nn.Linear(2, 1))
    model = pw.wrap_model(root, "fp32_master", backend)
    model(tensor([1, 1])).backward()
    assert pw.full_grads(model)["head.weight"].tolist() == [[3, 5]]
    assert_identical({"packed": pw.full_state_dict(model)["packed"]}, {"packed": packed.data.cpu()})


@on_ranks()
def test_float8_converts_suitable_linears_only(backend):
    if DEVICE.type == "cpu":
        with pytest.raises(pw.PolicyError, match="float8.emulate"):
            pw.wrap_model(llama(), "fp8", backend)
    policy = pw.load_policy("fp8", float8={"emulate": True}, keep_fp32={"names": ["*.o_proj"]})
    model = pw.wrap_model(llama(vocab_size=80, intermediate_size=40), policy, backend)
    converted = {
        name.rpartition(".")[2] for name, m in model.named_modules() if type(m).__name__ == "Float8Linear"
    }
    assert converted == {"q_proj", "k_proj", "v_proj"}
    for line in (
        "lm_head: the output head",
        "o_proj: kept in fp32",
        "down_proj: a side is not a multiple of 16",
    ):
        assert line in pw.describe(model)

    errors = []
    for policy in (pw.load_policy("fp8", float8={"emulate": True}), "fp32_master"):
        model = pw.wrap_model(LLAMA.build(), policy, backend)
        LLAMA.loss(model, 0).backward()
        errors.append(distance(pw.full_grads(model), reference_grads(LLAMA, [0])))
    assert 2 * errors[1] < errors[0] < 0.2
