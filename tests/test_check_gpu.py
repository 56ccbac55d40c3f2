"""What holds scripts/check_gpu together. Its parts take minutes, and `--rehearse` runs them."""

import os
import re
import shutil
import subprocess
import time
import venv

import psutil

from scripts.gpu import check as check_gpu
from scripts.gpu import parts, processes
from scripts.gpu.parts import Part
from scripts.gpu.processes import ROOT, Check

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
def test_needs_a_package(): import not_installed
def test_needs_our_own_module(): import scripts.gone
def test_ends_the_run(): pytest.exit("enough")
def test_is_not_chosen(): pass
"""


def check_in(folder):
    return Check(True, folder / "log.txt", check_gpu.environment(True, str(folder)), str(folder))


def test_parts_outlive_one_that_hangs_and_one_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.1)
    (tmp_path / "hangs.py").write_text(HANGS)
    commands = {"hangs": (1, tmp_path / "hangs.py"), "fails": (30, "-c 1/0"), "works": (30, "-c print(6*7)")}
    chosen = [Part(name, seconds, parts.benchmark(command)) for name, (seconds, command) in commands.items()]
    chosen.append(Part("lacks a package", 1, parts.benchmark("-c 1/0"), needs=("not_installed",)))
    start = time.monotonic()
    assert not check_gpu.run_parts(chosen, check_in(tmp_path), 124, tmp_path / "report.md")
    assert time.monotonic() - start < 50

    report = (tmp_path / "report.md").read_text()
    results = re.findall(r"^\| [\w ]+ \| \d+ \| (.*) \|$", report, re.MULTILINE)
    assert results == ["ran out of time", "failed with exit code 1", "ok", "skipped"]
    assert "ZeroDivisionError" in report and "## works\n\n42" in report
    child = int(re.search(r"child (\d+)", report)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_tests_that_were_not_reached_are_counted(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_some.py").write_text(TESTS)
    (tmp_path / "tests/test_more.py").write_text("import also_not_installed")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--share'), parser.addoption('--tier')"
    )
    monkeypatch.setattr(processes, "ROOT", tmp_path)
    monkeypatch.setattr(parts, "TESTS", {"some": "tests -k 'not chosen'"})
    check = check_in(tmp_path)
    check.deadline = time.monotonic() + 60
    text, problem = parts.tests(check)
    assert problem and "| some | 1 | 2 | 1 | 1 |" in text and "test_fails[two words]" in text
    assert "Tests that need also_not_installed, not_installed were skipped." in text


def test_a_bare_machine_is_told_what_to_install_before_anything_runs(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")  # away from any .wheels
    variables = {"PYTHON": str(tmp_path / "bare/bin/python"), "PATH": os.environ["PATH"]}
    done = subprocess.run([tmp_path / "scripts/check_gpu"], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and not (tmp_path / "outputs").exists()
    assert re.match(r"\S+ lacks torch, .*hydra-core", done.stderr) and "gather_wheels" in done.stderr


def test_the_tests_come_before_any_benchmark():
    titles = [part.title for part in check_gpu.choose_parts(["update", "tests"])]
    assert titles == [parts.PARTS[name].title for name in ("machine", "sharing", "tests", "update")]


def test_the_files_that_it_names_exist():
    source = (ROOT / "scripts/gpu/parts.py").read_text()
    modules = re.findall(r"\bscripts\.[\w.]+", source)
    names = re.findall(r"\btests/[\w/.]+", source) + [f"{name.replace('.', '/')}.py" for name in modules]
    assert names and [name for name in names if not (ROOT / name).exists()] == []
