"""Scripts in which a framework owns the loop."""

import json
from pathlib import Path

import pytest
import torch

from precisionwrap.cli import main
from tests.diagnostics.harness import findings, read, watch


def hugging_face_trainer(folder: Path, dtype: torch.dtype) -> None:
    from accelerate.state import AcceleratorState
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    rows = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(50, (64, 8))]
    arguments = TrainingArguments(
        str(folder / "trainer"),
        max_steps=4,
        warmup_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=True,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        report_to="none",
    )
    try:
        watch(
            Trainer(BertForSequenceClassification(config).to(dtype), arguments, train_dataset=rows).train,
            folder,
        )
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("dtype", "codes"),
    [(torch.float32, []), (torch.bfloat16, ["lost-updates", "low-precision-sum", "low-precision-norm"])],
)
def test_hugging_face_trainer(dtype: torch.dtype, codes: list[str], tmp_path: Path) -> None:
    hugging_face_trainer(tmp_path, dtype)
    assert read(tmp_path).steps == 4 and "bert.encoder.layer.1.output.dense.weight" in read(tmp_path).tensors
    assert list(findings(tmp_path)) == codes


def test_peft_and_trl_through_the_command_line(tmp_path: Path) -> None:
    script = Path(__file__).parent / "scripts" / "sft.py"
    assert (
        main(
            ["doctor", "--out", str(tmp_path), "--steps", "3", str(script), str(tmp_path / "sft"), "bfloat16"]
        )
        == 1
    )
    found = {finding["code"]: finding for finding in json.loads((tmp_path / "findings.json").read_text())}
    assert list(found) == ["lost-updates", "low-precision-sum", "low-precision-buffer"]
    assert (
        "base_model.model.model.layers.1.self_attn.q_proj.lora_A.default.weight"
        in found["lost-updates"]["tensors"]
    )
    assert not any("quince" in path.read_text() for path in tmp_path.glob("*.*"))
