"""The fixture was written by two fsdp1 ranks. It must never be written again."""

from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from tests.checkpoint.test_resume import everything
from tests.helpers import assert_identical, on_ranks, rank

FIXTURE = Path(__file__).with_name("format2")
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 4}


def experts():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURE / "experts-export", dtype=torch.float32)


@on_ranks("single", ("fsdp2", 3))
def test_format_2_still_loads_and_exports(backend, tmp_path):
    model = pw.wrap_model(experts(), "bf16_master24", backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
    assert pw.load_checkpoint(FIXTURE / "experts", model, optimizer) == {"step": 2}
    assert_identical(everything(model, optimizer), load_file(FIXTURE / "experts.safetensors"))

    prompted = pw.wrap_model(
        peft.get_peft_model(experts(), peft.PromptEncoderConfig(**PROMPT)), "fp32", backend
    )
    pw.load_checkpoint(FIXTURE / "prompt", prompted)
    pw.export(prompted, tmp_path / "live")
    expected = load_file(FIXTURE / "prompt.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "live" / "adapter_model.safetensors"), expected)

    export_checkpoint(FIXTURE / "prompt", prompt := tmp_path / f"prompt-{rank()}")
    assert_identical(load_file(prompt / "adapter_model.safetensors"), expected)
    export_checkpoint(FIXTURE / "experts", whole := tmp_path / f"experts-{rank()}", "float32")
    assert_identical(
        *(load_file(folder / "model.safetensors") for folder in (whole, FIXTURE / "experts-export"))
    )
