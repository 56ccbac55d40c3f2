"""What holds scripts/check_gpu together. Its parts take minutes, and `--rehearse` runs them."""

import re
import time

import psutil

from scripts.gpu import check as check_gpu
from scripts.gpu.check import Check, Part

HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("child", subprocess.Popen(["sleep", "60"]).pid)
time.sleep(60)
"""
TESTS = """
import pytest
def test_passes(): pass
@pytest.mark.parametrize("name", ["two words"])
def test_fails(name): assert False
def test_ends_the_run(): pytest.exit("enough")
def test_is_not_chosen(): pass
"""


def check_in(folder):
    return Check(True, folder / "log.txt", check_gpu.environment(True, str(folder)), str(folder))


def test_parts_outlive_one_that_hangs_and_one_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(check_gpu, "GRACE_SECONDS", 0.1)
    (tmp_path / "hangs.py").write_text(HANGS)
    commands = {"hangs": (1, tmp_path / "hangs.py"), "fails": (30, "-c 1/0"), "works": (30, "-c print(6*7)")}
    parts = [
        Part(name, weight, check_gpu.benchmark(command, "", ""))
        for name, (weight, command) in commands.items()
    ]
    start = time.monotonic()
    assert not check_gpu.run_parts(parts, check_in(tmp_path), 122, tmp_path / "report.md")
    assert time.monotonic() - start < 50

    report = (tmp_path / "report.md").read_text()
    results = re.findall(r"^\| \w+ \| \d+ \| (.*) \|$", report, re.MULTILINE)
    assert results == ["ran out of time", "failed with exit code 1", "ok"]
    assert "ZeroDivisionError" in report and "## works\n\n42" in report
    child = int(re.search(r"child (\d+)", report)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_tests_that_were_not_reached_are_counted(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_some.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--share')")
    monkeypatch.setattr(check_gpu, "ROOT", tmp_path)
    monkeypatch.setattr(check_gpu, "TESTS", {"some": "tests/test_some.py -k 'not chosen'"})
    check = check_in(tmp_path)
    check.deadline = time.monotonic() + 60
    text, problem = check_gpu.tests(check)
    assert problem and "| some | 1 | 1 | 0 | 1 |" in text and "test_fails[two words]" in text


def test_the_files_that_it_names_exist():
    source = (check_gpu.ROOT / "scripts/gpu/check.py").read_text()
    modules = re.findall(r"-m (scripts[\w.]+)", source)
    names = re.findall(r"\btests/[\w/]+\.py", source) + [f"{name.replace('.', '/')}.py" for name in modules]
    assert names and [name for name in names if not (check_gpu.ROOT / name).exists()] == []
