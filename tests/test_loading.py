"""Where the first values come from."""

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import nn

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, on_ranks, rank
from tests.zoo import LLAMA, SMALL, llama


def saved(model, folder, **options):
    if rank() == 0:
        model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


def empty(case=LLAMA):
    with init_empty_weights():
        model = case.build()
    getattr(model, "tie_weights", lambda: None)()
    return model


@pytest.mark.sweep
@on_ranks(
    "single",
    *DISTRIBUTED,
    ("fsdp1", 3),
    ("fsdp2", 3),
    policy=["fp32_master", "bf16_master24"],
    dtype=["bfloat16", "float32"],
)
def test_files_load_as_the_real_model_does(backend, policy, dtype, tmp_path):
    def real():
        model = LLAMA.build()
        for param in model.parameters():
            param.data = param.data.to(getattr(torch, dtype))
        return model

    loaded = pw.wrap_model(empty(), policy, backend, weights=saved(real(), tmp_path, max_shard_size="20KB"))
    expected = pw.wrap_model(real(), policy, backend)
    assert_identical(pw.full_state_dict(loaded), pw.full_state_dict(expected))
    for ours, theirs in zip(runtime_of(loaded).shards(), runtime_of(expected).shards(), strict=True):
        assert ours.hidden is theirs.hidden or torch.equal(ours.hidden, theirs.hidden)
    assert LLAMA.loss(loaded, 0).item() == LLAMA.loss(expected, 0).item()


@on_ranks()
def test_a_base_models_files_load_under_adapters(backend, tmp_path):
    model = peft.get_peft_model(empty(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):  # peft has put them on the base's device
            module.weight = nn.Parameter(torch.zeros(module.weight.shape))
    model = pw.wrap_model(model, "fp32", backend, weights=saved(LLAMA.build(), tmp_path))
    assert LLAMA.loss(model, 0).item() == pytest.approx(LLAMA.loss(LLAMA.build().to(DEVICE), 0).item())


@on_ranks(("all", 2))
def test_a_function_fills_the_same_model_on_every_backend():
    states = []
    for backend in DISTRIBUTED:
        model = empty(SMALL)
        torch.manual_seed(rank())
        model = pw.wrap_model(model, "fp32_master", backend, weights=lambda module: module.reset_parameters())
        states.append(pw.full_state_dict(model))
        assert_identical(states[-1], states[0])
    assert states[0]["blocks.1.norm.weight"].eq(1).all() and states[0]["first.weight"].std() > 0.1


@on_ranks()
def test_a_tensor_without_a_value_is_named(backend, tmp_path):
    def skips_biases(module):
        nn.init.ones_(module.weight)

    def file(name, change):
        tensors = SMALL.build().state_dict()
        change(tensors)
        save_file(tensors, tmp_path / f"{name}{rank()}.safetensors")
        return tmp_path / f"{name}{rank()}.safetensors"

    (tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(20))
    for weights, message in [
        (None, "first.weight, .*no `weights`"),
        (skips_biases, "left blocks.0.norm.bias"),
        (file("lacking", lambda t: t.pop("last.bias")), "last.bias: on the meta device, and the files lack"),
        (file("shaped", lambda t: t.update({"last.bias": torch.ones(3)})), r"last.bias has shape \[5\]"),
        (tmp_path / "cut.safetensors", "not a whole safetensors file"),
        (tmp_path / "nowhere", "not a safetensors file or a folder"),
    ]:
        with pytest.raises(pw.PolicyError, match=message):
            pw.wrap_model(empty(SMALL), "fp32", backend, weights=weights)
    with torch.device("meta"):
        model = LLAMA.build()
    with pytest.raises(pw.PolicyError, match="inv_freq"):
        pw.wrap_model(model, "fp32", backend, weights=saved(LLAMA.build(), tmp_path / "llama"))


@on_ranks(*DISTRIBUTED)
def test_meta_ranks_get_rank_0s_buffers(backend):
    with torch.device(["cpu", "meta"][rank()]):
        model = llama()
    inv_freq = pw.wrap_model(model, "bf16_sr", backend).model.rotary_emb.inv_freq
    assert inv_freq.dtype == torch.float32 and inv_freq.tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


@on_ranks(("all", 2), dtype=["bfloat16", "float16"])
def test_dither_fills_the_cell_and_changes_no_compute_bit(dtype):
    policy = pw.Policy(compute_dtype=dtype)

    def build():
        model = LLAMA.build().to(policy.compute_dtype)
        model.lm_head.weight.data[0] = 0
        model.model.layers[0].mlp.requires_grad_(False)
        return model

    before = build().state_dict()
    after, *others = (pw.full_state_dict(pw.wrap_model(build(), policy, backend)) for backend in DISTRIBUTED)
    for other in others:
        assert_identical(other, after)
    for name, weight in after.items():
        assert torch.equal(weight.to(policy.compute_dtype), before[name])
        moved = (weight != before[name]).float().mean()
        assert moved == 0 if "norm" in name or "0.mlp" in name else moved > 0.95
    assert not after["lm_head.weight"][0].any()
    for off in (pw.load_policy(policy, dither=False), "fp32"):
        plain = pw.full_state_dict(pw.wrap_model(build(), off, "ddp"))
        assert all(torch.equal(plain[name].float(), before[name].float()) for name in before)
