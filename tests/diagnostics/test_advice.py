"""A fix is written for the script that was watched, and running it as printed cures the fault."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import precisionwrap as pw
from precisionwrap.diagnostics.checks.advice import ADVICE
from precisionwrap.diagnostics.checks.finding import CODES
from tests.diagnostics import cases, loss_cases, rounding_cases
from tests.diagnostics.harness import findings, watch
from tests.diagnostics.loops import Net, adamw, train

pytestmark = pytest.mark.filterwarnings("ignore::precisionwrap.errors.PrecisionWarning")


def test_every_code_has_advice_with_no_private_name() -> None:
    assert list(ADVICE) == list(CODES)
    for advice in ADVICE.values():
        assert not re.search(r"\w\._", " ".join([advice.fix, advice.policy_fix, *advice.fix_in.values()]))


def stalled_masters() -> torch.nn.Module:
    return Net().bfloat16().float()


@pytest.mark.parametrize(
    ("code", "make", "options", "policy"),
    [
        ("lost-updates", lambda: Net().bfloat16(), {}, '"bf16_sr"'),
        (
            "low-precision-sum",
            lambda: Net().bfloat16(),
            {"micro_batches": 2},
            'pw.load_policy("bf16_sr", accumulate_dtype="float32")',
        ),
        ("low-precision-loss", lambda: Net().bfloat16(), {"loss_of": F.cross_entropy}, '"bf16_sr"'),
        ("stalled-compute-weights", stalled_masters, {"autocast": torch.bfloat16}, '"bf16_sr"'),
        (
            "underflow",
            Net,
            {"autocast": torch.float16, "loss_of": rounding_cases.faint(1e-5)},
            '"fp16_master"',
        ),
    ],
)
def test_a_plain_loop_is_cured_by_its_lines(
    code: str, make, options: dict, policy: str, tmp_path: Path
) -> None:
    model = make()
    watch(lambda: train(model, adamw(model, 6e-7), **options), tmp_path / "before")
    importing, wrap_model, wrap_optimizer, _ = findings(tmp_path / "before")[code].lines
    assert wrap_model.startswith(f"model = pw.wrap_model(model, {policy})")

    script = {"model": make(), "adamw": adamw}
    exec("\n".join([importing, wrap_model, "optimizer = adamw(model, 6e-7)", wrap_optimizer]), script)
    watch(
        lambda: train(script["model"], script["optimizer"], **options | {"autocast": None}),
        tmp_path / "after",
    )
    assert findings(tmp_path / "after") == {}


def test_a_stalled_average_is_cured_by_its_lines(tmp_path: Path) -> None:
    watch(lambda: rounding_cases.CASES["torchs_average"].train(True), tmp_path / "before")
    *wrapping, _, _, build, update = findings(tmp_path / "before")["stalled-average"].lines

    def cured() -> None:
        script = {"model": Net()}
        exec("\n".join([*wrapping, build]), script)
        train(script["model"], before_forward=lambda step: exec(update, script))
        with script["ema"].applied():
            assert not torch.equal(script["model"].stem.weight, Net().stem.weight)

    watch(cured, tmp_path / "after")
    assert findings(tmp_path / "after") == {}


def test_a_script_that_has_a_policy_is_told_what_to_change_in_it(tmp_path: Path) -> None:
    def under(policy: pw.Policy, folder: Path) -> dict:
        model = pw.wrap_model(Net(), policy, "single")
        watch(lambda: train(model, pw.wrap_optimizer(adamw(model), model), micro_batches=2), folder)
        return findings(folder)

    line = under(pw.load_policy("bf16_8bit"), tmp_path / "before")["low-precision-sum"].lines[1]
    changed = eval(re.search(r"pw\.load_policy\(.*?\)", line)[0], {"pw": pw, "policy": "bf16_8bit"})
    assert changed.state_dtype == torch.int8 and under(changed, tmp_path / "after") == {}


def test_a_policy_that_returns_16_bits_to_a_loss_is_told_to_widen_them(tmp_path: Path) -> None:
    watch(lambda: loss_cases.CASES["policy_that_leaves_outputs_in_bf16"].train(True), tmp_path)
    assert 'load_policy(policy, output_dtype="float32")' in findings(tmp_path)["low-precision-loss"].lines[1]


@pytest.mark.parametrize("name", ["bf16_sr_that_rounds_to_nearest", "lion_against_kahan_sums"])
def test_bf16_sr_is_not_offered_where_it_failed_or_may_refuse_the_optimizer(
    name: str, tmp_path: Path
) -> None:
    watch(lambda: rounding_cases.CASES[name].train(True), tmp_path)
    assert '"fp32_master"' in findings(tmp_path)["lost-updates"].lines[1]


def test_bf16_sr_is_offered_for_any_of_torchs_optimizers(tmp_path: Path) -> None:
    model = Net().bfloat16()
    watch(lambda: train(model, torch.optim.RMSprop(model.parameters(), 1e-7)), tmp_path)
    assert '"bf16_sr"' in findings(tmp_path)["lost-updates"].lines[1]


def test_no_policy_is_offered_for_steps_too_small_for_float32(tmp_path: Path) -> None:
    watch(lambda: cases.CASES["steps_too_small_for_fp32"].train(True), tmp_path)
    finding = findings(tmp_path)["lost-updates"]
    assert "Raise the learning rate" in finding.fix and finding.lines == ()
