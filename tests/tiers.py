"""The suite's three tiers, as a pytest plugin.

    quick   scripts/test
    slow    .ci/run, after the quick tier
    sweep   scripts/sweeps/matrices, and not CI

A test is quick unless it is marked `slow`. Of a parametrized test, the quick tier runs each value once, on a
backend that differs from test to test. The other cases are its *repeats*. They are slow, or in the sweep tier if
the test is marked `sweep`. So CI runs every test, and every value of its parameters but the backend.
"""

import random
import re
from collections import Counter, defaultdict

import pytest

TIERS = ("quick", "slow", "sweep")
BACKEND = re.compile(r"(single|ddp|fsdp1|fsdp2)(x\d+)?")  # as in a case's id


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=[*TIERS, "all"],
        help="which tests to run; the default is quick, or all of those that you name by path or with -k",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of scripts/test, and run by .ci/run")
    config.addinivalue_line(
        "markers", "sweep: its repeats are left out of CI, and run by scripts/sweeps/matrices"
    )


@pytest.hookimpl(tryfirst=True)  # before -k removes any case of a matrix
def pytest_collection_modifyitems(config, items):
    option = config.option
    wanted = option.tier or ("all" if option.file_or_dir or option.keyword else "quick")
    if wanted != "all":
        tiers = assign_tiers(items)
        config.hook.pytest_deselected(items=[item for item in items if tiers[item] != wanted])
        items[:] = [item for item in items if tiers[item] == wanted]


def assign_tiers(items):
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    tiers = {}
    for name, cases in tests.items():
        firsts = _cases_that_use_each_value(cases, seed=name)
        for case in cases:
            if case in firsts:
                tiers[case] = "slow" if case.get_closest_marker("slow") else "quick"
            else:
                tiers[case] = "sweep" if case.get_closest_marker("sweep") else "slow"
    return tiers


def _cases_that_use_each_value(cases, seed):
    """Take the case with the most unused values until none is left, on the backend that has been used least."""
    cases = random.Random(seed).sample(cases, len(cases))
    cases.sort(key=lambda case: _backend(case).startswith("single"))  # real ranks come first
    unused = {value for case in cases for value in _values(case)}
    chosen, backends = set(), Counter()
    while unused or not chosen:
        best = max(cases, key=lambda case: (len(_values(case) & unused), -backends[_backend(case)]))
        chosen.add(best)
        unused -= _values(best)
        backends[_backend(best)] += 1
    return chosen


def _backend(case):
    return next(filter(BACKEND.fullmatch, _ids(case)), "")


def _values(case):
    return {(place, value) for place, value in enumerate(_ids(case)) if not BACKEND.fullmatch(value)}


def _ids(case):
    """One for each `parametrize` of the test. pytest's public `callspec.id` joins them beyond telling apart."""
    return case.callspec._idlist if hasattr(case, "callspec") else []
