"""The tiers divide the suite: each case is in one, and a matrix keeps every value in its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest
backends = pytest.mark.parametrize("backend", ["a", "b"])
policies = pytest.mark.parametrize("policy", ["x", "y", "z"])

def test_plain(): pass
@backends
def test_list(backend): pass
@policies
@backends
def test_matrix(backend, policy): pass
@pytest.mark.slow
@policies
@backends
def test_slow(backend, policy): pass
@pytest.mark.sweep
def test_sweep(): pass
"""
DIAGONAL, REST = ("a-x", "b-y", "a-z"), ("b-x", "a-y", "b-z")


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


def cases(test, ids):
    return {f"{test}[{case}]" for case in ids}


def test_each_case_is_in_one_tier(chosen):
    assert chosen() == {"plain", *cases("list", "ab"), *cases("matrix", DIAGONAL)}
    assert chosen("--tier", "slow") == cases("matrix", REST) | cases("slow", DIAGONAL)
    assert chosen("--tier", "sweep") == {"sweep", *cases("slow", REST)}


def test_a_named_test_runs_whatever_its_tier(chosen):
    assert chosen("test_suite.py::test_slow") == cases("slow", DIAGONAL + REST)
    assert chosen("-k", "test_sweep") == {"sweep"}
