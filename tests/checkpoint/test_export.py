from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting import trace, write
from tests.helpers import DEVICE, Dot, assert_identical, on_ranks, rank
from tests.zoo import LLAMA, MODELS, llama, train, wrapped_adamw


@pytest.mark.sweep
@on_ranks(name=["llama_tied", "t5", "mixtral", "resnet"])
def test_from_pretrained_reads_it(backend, name, tmp_path):
    case = MODELS[name]
    model, optimizer = wrapped_adamw(case, "fp32_master", backend)
    model.config.dtype = torch.bfloat16  # as for a model that was loaded in bf16
    train(case, model, optimizer, [0])
    pw.export(model, tmp_path)
    loaded = type(case.build()).from_pretrained(tmp_path)
    assert_identical(loaded.state_dict(), pw.full_state_dict(model))
    if name == "llama_tied":
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@on_ranks()
def test_peft_reads_an_adapter(backend, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=backend == "single"
    )
    model = pw.wrap_model(peft.get_peft_model(llama(), config), "fp32", backend)
    train(
        LLAMA, model, pw.wrap_optimizer(torch.optim.AdamW(pw.param_groups(model, 0), 0.01), model), range(2)
    )
    pw.export(model, tmp_path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path).to(DEVICE)
    assert LLAMA.loss(loaded, 0).item() == pytest.approx(LLAMA.loss(model, 0).item(), abs=1e-6)


@on_ranks()
def test_a_plain_tied_model_loads_strictly(backend, tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        model[1].weight = model[0].weight
        return model

    model, plain = pw.wrap_model(build(), "fp32_master", backend), build()
    pw.export(model, tmp_path)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_identical(plain.state_dict(), pw.full_state_dict(model))


@on_ranks("single", "fsdp1", dtype=[None, "fp32", "bf16"])
def test_a_checkpoint_exports_what_the_model_does(backend, dtype, tmp_path):
    model = pw.wrap_model(LLAMA.build().bfloat16(), "bf16_master24", backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
    train(LLAMA, model, optimizer, [0])
    pw.export(model, tmp_path / "live", dtype)
    pw.save_checkpoint(tmp_path / "saved", model, optimizer)
    export_checkpoint(tmp_path / "saved", mine := tmp_path / str(rank()), dtype)
    assert {f.name: f.read_bytes() for f in mine.iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "live").iterdir()
    }
    name = "model.embed_tokens.weight"
    exported, visible = load_file(mine / "model.safetensors")[name], pw.full_state_dict(model)[name]
    assert torch.equal(exported, visible) == (dtype != "fp32")  # fp32 shows the hidden bits
    torch.testing.assert_close(exported.float(), visible.float(), rtol=2**-8, atol=0)


@on_ranks("single", "fsdp2")
def test_a_weight_that_would_overflow_float16_is_refused(backend, tmp_path):
    with pytest.raises(CheckpointError, match="w would overflow float16"):
        pw.export(pw.wrap_model(Dot([1.0, 1e6]), "fp32_master", backend), tmp_path / "out", "fp16")


class LargestTensor(TorchDispatchMode):
    """The size, in fp32 elements, of the largest tensor that an operation has made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not (func.is_view or result.is_meta):
            self.elements = max(self.elements, result.numel() * result.itemsize // 4)
        return result


@on_ranks("single", "fsdp1", "fsdp2")
def test_temporaries_do_not_grow_with_a_tensor(backend, tmp_path):
    values = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    model = pw.wrap_model(Dot(values), "bf16_master24", backend)
    with mock.patch.object(write, "CHUNK", 4096), LargestTensor() as largest:
        pw.export(model, tmp_path, "fp32")
    assert largest.elements == 4096
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors")["w"], values, rtol=2**-15, atol=0)


def test_the_layout_is_traced_again_only_when_the_model_has_changed(tmp_path):
    model = llama()
    model.register_buffer("counts", torch.zeros(2))
    model = pw.wrap_model(model, "bf16_sr")
    with mock.patch.object(trace, "_saved_tensors", wraps=trace._saved_tensors) as traced:
        for _ in range(2):
            pw.save_checkpoint(tmp_path / "saved", model)
        assert traced.call_count == 1
    model.counts = torch.ones(3, device=DEVICE)
    pw.save_checkpoint(tmp_path / "saved", model)
    export_checkpoint(tmp_path / "saved", tmp_path / "model")
    assert load_file(tmp_path / "model/model.safetensors")["counts"].tolist() == [1, 1, 1]
    model.generation_config.max_new_tokens = 77
    pw.export(model, tmp_path / "model")
    assert "77" in (tmp_path / "model/generation_config.json").read_text()
