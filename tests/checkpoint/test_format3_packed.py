"""One process wrote these checkpoints of a packed base, after a step on `build`'s model. Never write them again."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from tests.helpers import assert_identical, on_ranks, rank

FIXTURE = Path(__file__).with_name("format3")


def build(form, backend):
    """Its values come from no generator, so that they are the same under any version of torch."""
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(*blocks).bfloat16()
    for index, (name, param) in enumerate(model.named_parameters()):
        param.requires_grad_(name.endswith("bias"))
        param.data.copy_(((torch.arange(param.numel()) * 37 + index) % 101 - 50).view(param.shape) / 128)
    model = pw.wrap_model(model, pw.load_policy("fp32_master", frozen_dtype=form), backend)
    return model, pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)


@on_ranks("single", "fsdp2", form=["nf4", "int8"])
def test_a_packed_base_in_format_3_still_loads_and_exports(backend, form, tmp_path):
    expected = load_file(FIXTURE / f"{form}.safetensors")
    model, optimizer = build(form, backend)
    pw.load_checkpoint(FIXTURE / form, model, optimizer)
    assert_identical(pw.full_state_dict(model), expected)

    export_checkpoint(FIXTURE / form, out := tmp_path / str(rank()), None)
    assert_identical(load_file(out / "model.safetensors"), expected)
