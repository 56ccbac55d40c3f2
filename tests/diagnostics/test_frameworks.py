"""Scripts in which a framework owns the loop."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from precisionwrap.cli import main
from tests.diagnostics.harness import findings, read, watch
from tests.diagnostics.loops import Net, adamw, batches, cross_entropy
from tests.recipes.runs import run


def hugging_face_trainer(folder: Path, dtype: torch.dtype, fix: tuple[str, ...] = ()) -> None:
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
    model = BertForSequenceClassification(config).to(dtype)
    try:
        trainer = Trainer(model, arguments, train_dataset=rows)
        exec("\n".join(fix), {"trainer": trainer})
        watch(trainer.train, folder)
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
    if codes:
        finding = findings(tmp_path)["lost-updates"]
        assert (
            finding.lines[-1].startswith('pw.wrap_trainer(trainer, "bf16_sr")') and "bf16=True" in finding.fix
        )


def test_a_trainer_is_cured_by_its_lines(tmp_path: Path) -> None:
    hugging_face_trainer(tmp_path / "before", torch.bfloat16)
    hugging_face_trainer(
        tmp_path / "after", torch.bfloat16, findings(tmp_path / "before")["low-precision-sum"].lines
    )
    assert findings(tmp_path / "after") == {}
    assert read(tmp_path / "after").steps == 4 and read(tmp_path / "after").framework == "trainer"
    assert set(read(tmp_path / "after").tensors) == set(read(tmp_path / "before").tensors)


def test_a_loop_on_accelerate_is_cured_by_its_lines(tmp_path: Path) -> None:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def script(fix: tuple[str, ...] = ()) -> None:
        accelerator, model = Accelerator(), Net().bfloat16()
        exec("\n".join(fix), {"accelerator": accelerator})
        model, optimizer = accelerator.prepare(model, adamw(model, 6e-7))
        for inputs, labels in itertools.islice(batches(), 4):
            accelerator.backward(cross_entropy(model(inputs.bfloat16()), labels))
            optimizer.step()
            optimizer.zero_grad()

    try:
        watch(script, tmp_path / "before")
        lines = findings(tmp_path / "before")["lost-updates"].lines
        watch(lambda: script(lines), tmp_path / "after")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert lines[-1].startswith('pw.wrap_accelerator(accelerator, "bf16_sr")')
    assert findings(tmp_path / "after") == {}
    assert read(tmp_path / "after").steps == 4 and read(tmp_path / "after").framework == "accelerate"


def lightning_trainer(folder: Path, **options: object) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = Net()

        def training_step(self, batch: tuple) -> torch.Tensor:
            return cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self, 6e-7)

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_steps=4, devices=1, **quiet, **options)
    watch(lambda: trainer.fit(Module(), batches()), folder)


def test_lightning(tmp_path: Path) -> None:
    lightning_trainer(tmp_path, precision="bf16-true")
    finding = findings(tmp_path)["lost-updates"]
    assert 'strategy=PolicyStrategy("bf16_sr")' in finding.lines[-1] and "bf16-mixed" in finding.fix

    exec(finding.lines[0], names := {})
    lightning_trainer(tmp_path / "after", strategy=names["PolicyStrategy"]("bf16_sr"))
    assert findings(tmp_path / "after") == {}
    assert read(tmp_path / "after").steps == 4 and read(tmp_path / "after").framework == "lightning"


def test_a_recipe_is_given_overrides_that_cure_it(tmp_path: Path) -> None:
    (tmp_path / "rows.jsonl").write_text('{"prompt": "quince and", "completion": " medlar"}\n' * 16)
    base = f"model=tiny dataset.path={tmp_path}/rows.jsonl max_steps=2 optimizer.lr=6e-7 grad_accum=2 batch_size=2"

    def doctor(name: str, overrides: str) -> dict:
        watch(lambda: run(tmp_path / name, f"{base} {overrides}"), tmp_path / f"{name}-logs")
        return findings(tmp_path / f"{name}-logs")

    found = doctor("pure", "policy=bf16_pure")
    assert found["lost-updates"].lines == ("+policy=bf16_sr",)
    assert doctor("cured", " ".join(line for finding in found.values() for line in finding.lines)) == {}


@pytest.mark.slow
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
    assert 'pw.wrap_trainer(trainer, "bf16_sr")' in found["lost-updates"]["policy_fix"]
    assert not any("quince" in path.read_text() for path in tmp_path.glob("*.*"))
