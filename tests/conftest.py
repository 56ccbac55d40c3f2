"""Groups of real ranks, started once and shared by the tests."""

import compileall
import gc
import os

import pytest
from hypothesis import settings

from tests import set_survivors_aside
from tests.ranks import TIMEOUT, WAYS_TO_SHARE, Ranks

pytest_plugins = ["tests.tiers"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--sequences", type=int, default=40, help="how many training loops to draw for each backend"
    )
    parser.addoption(
        "--share",
        choices=[*WAYS_TO_SHARE, "none"],
        default=WAYS_TO_SHARE[0],
        help="how ranks share a GPU when there are too few; with none, such tests are skipped",
    )
    parser.addoption(
        "--all-layouts", action="store_true", help="run every reproducible case on up to six ranks"
    )
    parser.addoption("--rank-timeout", type=int, default=TIMEOUT, help="seconds until ranks count as hung")


def pytest_sessionstart(session):
    # Under PYTHONDONTWRITEBYTECODE, which many containers set, every child process would compile these again.
    for package in ("precisionwrap", "recipes"):
        compileall.compile_dir(session.config.rootpath / package, quiet=2)


def pytest_runtest_logstart():
    set_survivors_aside()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    """`ranks(2)(function, *args)` runs a module-level function on two ranks, and returns each one's result."""
    groups, options = {}, pytestconfig.option
    yield lambda size: groups.setdefault(size, Ranks(size, options.share, options.rank_timeout)).run
    for group in groups.values():
        group.close()
