"""A planted fault gives its code and no other, its healthy twin gives none, and watching changes no bit."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from precisionwrap.diagnostics.checks import caveats
from precisionwrap.diagnostics.checks.finding import CODES
from tests.diagnostics import cases, gather_cases, loss_cases, rank_cases, rounding_cases
from tests.diagnostics.harness import ROOT, example, findings, read, watch, watch_and_check_bits

pytestmark = pytest.mark.filterwarnings("ignore::precisionwrap.errors.PrecisionWarning")
ON_ONE_PROCESS = cases.CASES | rounding_cases.CASES | loss_cases.CASES
twins = pytest.mark.parametrize("planted", [True, False], ids=["planted", "healthy"])


def check(case: cases.Case, planted: bool, folder: Path) -> None:
    found = findings(folder)
    assert list(found) == ([case.code] if planted else []), found
    if planted:
        assert case.says in found[case.code].message
        assert case.where is None or case.where in found[case.code].tensors


@twins
@pytest.mark.parametrize("name", ON_ONE_PROCESS)
def test_on_one_process(name: str, planted: bool, tmp_path: Path) -> None:
    watch_and_check_bits(functools.partial(ON_ONE_PROCESS[name].train, planted), tmp_path)
    check(ON_ONE_PROCESS[name], planted, tmp_path)


@twins
@pytest.mark.parametrize("name", rank_cases.CASES)
def test_on_two_ranks(name: str, planted: bool, ranks: Callable, tmp_path: Path) -> None:
    ranks(2)(rank_cases.log_case, name, planted, tmp_path)
    assert read(tmp_path).ranks == [0, 1]
    check(rank_cases.CASES[name], planted, tmp_path)


@twins
@pytest.mark.parametrize("name", gather_cases.CASES)
def test_a_statistic_of_a_gather_needs_no_gradient(
    name: str, planted: bool, ranks: Callable, tmp_path: Path
) -> None:
    ranks(2)(gather_cases.log_case, name, planted, tmp_path)
    check(gather_cases.CASES[name], planted, tmp_path)


@pytest.mark.parametrize("backend", rank_cases.BACKENDS)
def test_watching_a_policy_changes_no_bit(backend: str, ranks: Callable, tmp_path: Path) -> None:
    ranks(2)(rank_cases.log_policy, backend, tmp_path)
    assert read(tmp_path).setup["backend"] == backend


def test_every_code_has_a_case_and_is_documented() -> None:
    assert {case.code for case in (ON_ONE_PROCESS | rank_cases.CASES).values()} == set(CODES)
    manual = (ROOT / "docs" / "doctor.md").read_text()
    assert [code for code in CODES if f"`{code}`" not in manual] == []


@pytest.mark.parametrize(
    "name", [*rank_cases.PLAIN, *(f"{p} {b}" for p in rank_cases.POLICIES for b in rank_cases.BACKENDS)]
)
def test_correct_scripts_give_no_finding(name: str, two_ranks: Callable) -> None:
    assert findings(two_ranks(name)) == {}


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_a_sharded_reference_model_is_no_average(backend: str, two_ranks: Callable) -> None:
    assert findings(two_ranks(f"reference {backend}")) == {}


def test_tensors_that_ranks_never_share_are_a_note_and_not_drift(two_ranks: Callable) -> None:
    assert findings(two_ranks("split by hand")) == {}
    assert any("sharded by hand" in note for note in caveats(read(two_ranks("split by hand"))))


@pytest.mark.parametrize("put_back", rank_cases.WAYS_TO_PUT_BACK)
def test_the_gather_that_is_called_clean_gives_the_exact_gradient(put_back: str, ranks: Callable) -> None:
    ranks(2)(rank_cases.check_put_back, put_back)


def test_the_manuals_gather_gives_the_exact_gradient(ranks: Callable) -> None:
    [snippet] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "doctor.md").read_text())
    ranks(2)(rank_cases.check_snippet, snippet)


def test_an_optimizer_that_steps_late_is_a_note(tmp_path: Path) -> None:
    watch(lambda: cases.adversarial(every=25), tmp_path)
    assert any("first stepped after 25 steps" in note for note in caveats(read(tmp_path)))


def test_rounding_that_cannot_be_judged_is_a_note(tmp_path: Path) -> None:
    watch(lambda: rounding_cases.under("bf16_sr", None, lr=1e-11), tmp_path)
    assert findings(tmp_path) == {}
    assert any("whether rounding makes up" in note for note in caveats(read(tmp_path)))


def test_a_gather_is_named_by_its_line(two_ranks: Callable) -> None:
    [site] = findings(two_ranks("fsdp_fp16.py"))["detached-gather"].tensors
    file, line = site.split(":")
    assert "dist.all_gather(" in (ROOT / "examples" / file).read_text().splitlines()[int(line) - 1]


SUSPECTS = {
    "tiny_rate.py": "lost-updates low-precision-sum low-precision-buffer low-precision-norm",
    "tiny_rate.py --fp32-weights": "stalled-compute-weights",
    "tiny_rate_ported.py": "",
    "fsdp_fp16.py": "clip-before-unscale detached-gather local-clip "
    "low-precision-sum low-precision-buffer low-precision-norm",
    "fsdp_fp16_ported.py": "",
    "other_device.py": "grad-layout",
    "other_device_ported.py": "",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", SUSPECTS)
def test_the_three_reports_and_their_ports(command: str, two_ranks: Callable, tmp_path: Path) -> None:
    if command in rank_cases.RUNS:
        tmp_path = two_ranks(command)
    else:
        watch(lambda: example(*command.split()), tmp_path, steps=3)
    assert list(findings(tmp_path)) == SUSPECTS[command].split()
