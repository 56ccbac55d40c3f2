"""Saving by the clock."""

import contextlib
import time
from unittest import mock

import pytest
import yaml

from recipes.training import progress
from recipes.training.loop import Loop
from tests.helpers import rank
from tests.recipes.runs import assert_same_weights, run, run_all


@pytest.fixture(scope="module")
def seven(base):
    return f"{base} max_steps=7 keep_checkpoints=null sample_tokens=0"


@contextlib.contextmanager
def taking(minutes, owner=Loop, name="step"):
    """By the clock, each call takes this much longer."""
    clock = time.monotonic
    with (
        mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as function,
        mock.patch.object(time, "monotonic", lambda: clock() + 60 * minutes * function.call_count),
    ):
        yield


def saved_steps(done):
    assert done.error is None
    return sorted(int(path.name.removeprefix("step-")) for path in done.folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [("", [3, 6]), ("save_minutes=null", []), ("save_minutes=20 save_every=3", [2, 3, 5, 6, 7])],
)
def test_a_run_saves_when_that_long_has_passed_since_its_last_save(tmp_path, seven, settings, steps):
    with taking(11):
        assert saved_steps(run(tmp_path, f"{seven} {settings}")) == steps


def test_the_time_that_a_save_takes_does_not_count(tmp_path, seven):
    with taking(60, progress, "save"):
        assert saved_steps(run(tmp_path, f"{seven} save_every=4")) == [4, 7]


def run_with_one_fast_clock(root, arguments):
    with taking(11 if rank() == 1 else 0):
        return run_all(root, {"run": arguments})["run"]


def test_all_ranks_save_when_one_ranks_clock_says_so(ranks, tmp_path, seven):
    done, _ = ranks(2)(run_with_one_fast_clock, tmp_path, seven)
    assert saved_steps(done) == [3, 6]
    jobs = {"resumed": f"{seven} resume={done.folder}/checkpoints/step-000003"}
    assert_same_weights(ranks(2)(run_all, tmp_path, jobs)[0]["resumed"], done)


def test_a_run_resumes_from_a_config_that_does_not_list_the_key(tmp_path, seven):
    assert run(tmp_path, f"{seven} max_steps=1 save_every=1").error is None
    values = yaml.safe_load((tmp_path / "config.yaml").read_text())
    del values["save_minutes"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    done = run(tmp_path, f"max_steps=2 resume=true --config-path {tmp_path} --config-name config")
    assert saved_steps(done) == [1, 2]
