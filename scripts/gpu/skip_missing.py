"""A pytest plugin that skips a test whose package is not installed, as on a machine with no network."""

import re

import pytest

# A missing module of our own is a failure.
_MISSING = re.compile(
    r"ModuleNotFoundError: No module named '(?!(?:precisionwrap|recipes|scripts|tests)\b)(\w+)'"
)


def _skip_if_missing(
    report: pytest.CollectReport | pytest.TestReport,
) -> pytest.CollectReport | pytest.TestReport:
    if report.failed and (found := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: needs {found[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_missing((yield))
