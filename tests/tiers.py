"""The suite's three tiers, as a pytest plugin.

    quick   scripts/test
    slow    .ci/run, after the quick tier
    sweep   scripts/sweeps/matrices, and not CI

A test is quick, unless it is marked `slow` or `sweep`. One rule thins out matrices: a test with several
parameters, such as backends by policies, keeps enough cases in its tier to use every value of each. Its other
cases go one tier down.
"""

from collections import defaultdict

import pytest

TIERS = ("quick", "slow", "sweep")


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=[*TIERS, "all"],
        help="which tests to run; the default is quick, or all of those that you name by path or with -k",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of scripts/test, and run by .ci/run")
    config.addinivalue_line("markers", "sweep: left out of CI, and run by scripts/sweeps/matrices")


@pytest.hookimpl(tryfirst=True)  # before -k removes any case of a matrix
def pytest_collection_modifyitems(config, items):
    option = config.option
    wanted = option.tier or ("all" if option.file_or_dir or option.keyword else "quick")
    if wanted != "all":
        tiers = assign_tiers(items)
        config.hook.pytest_deselected(items=[item for item in items if tiers[item] != wanted])
        items[:] = [item for item in items if tiers[item] == wanted]


def assign_tiers(items):
    matrices = defaultdict(list)
    for item in items:
        matrices[item.nodeid.partition("[")[0], _marked_tier(item)].append(item)
    tiers = {}
    for (_, tier), cases in matrices.items():
        tier_below = TIERS[min(TIERS.index(tier) + 1, len(TIERS) - 1)]
        kept = _cases_that_use_every_value(cases)
        tiers |= {case: tier if case in kept else tier_below for case in cases}
    return tiers


def _marked_tier(item):
    return next((tier for tier in ("sweep", "slow") if item.get_closest_marker(tier)), "quick")


def _cases_that_use_every_value(cases):
    """Take the case with the most unused values, until none is left. Ties go to the least used ones."""
    values = {case: _values(case) for case in cases}
    uses = {value: 0 for case in cases for value in values[case]}
    kept = set()
    while not kept or 0 in uses.values():
        best = min(cases, key=lambda case: sorted(uses[value] for value in values[case]))
        kept.add(best)
        for value in values[best]:
            uses[value] += 1
    return kept


def _values(item):
    """For each `parametrize` of the test, its place and the id of this case's value."""
    callspec = getattr(item, "callspec", None)
    return list(enumerate(callspec._idlist)) if callspec else []
