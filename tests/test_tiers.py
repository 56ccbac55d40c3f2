"""The tiers divide the suite: each case is in one, and the quick one keeps every value of a matrix."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SUITE = """
import pytest
backends = pytest.mark.parametrize("backend", ["single", "ddp", "fsdp2"])
policies = pytest.mark.parametrize("policy", ["x", "y"])

def test_plain(): pass
@policies
@backends
def test_matrix(backend, policy): pass
@pytest.mark.slow
@backends
def test_slow(backend): pass
@pytest.mark.sweep
@backends
def test_swept(backend): pass
"""


@pytest.fixture
def chosen(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    variables = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "tests.tiers", "--collect-only", "-q", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True
        )
        return set(re.findall(r"::test_(\S+)", done.stdout))

    return collect


def counts(cases):
    return Counter(case.partition("[")[0] for case in cases)


def test_each_case_is_in_one_tier_and_each_value_is_quick_on_real_ranks(chosen):
    quick, slow, sweep = chosen(), chosen("--tier", "slow"), chosen("--tier", "sweep")
    assert counts(quick) == {"plain": 1, "matrix": 2, "swept": 1}
    assert counts(slow) == {"matrix": 4, "slow": 3}
    assert counts(sweep) == {"swept": 2}
    assert len(quick | slow | sweep) == 13
    assert quick & {"swept[ddp]", "swept[fsdp2]"}
    assert {"matrix[ddp-x]", "matrix[fsdp2-y]"} < quick or {"matrix[fsdp2-x]", "matrix[ddp-y]"} < quick


def test_a_named_test_runs_whatever_its_tier(chosen):
    assert counts(chosen("test_suite.py::test_slow")) == {"slow": 3}
    assert counts(chosen("-k", "test_swept")) == {"swept": 3}
