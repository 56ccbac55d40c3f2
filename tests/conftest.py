"""Groups of real ranks, started once and shared by the tests."""

import os

import pytest
from hypothesis import settings

from tests.ranks import Ranks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--sequences", type=int, default=40, help="how many training loops to draw for each backend"
    )


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2)(function, *args)` runs a module-level function on two ranks, and returns each one's result."""
    groups = {}
    yield lambda size: groups.setdefault(size, Ranks(size)).run
    for group in groups.values():
        group.close()
