import functools
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.diagnostics import rank_cases


@pytest.fixture(scope="session")
def two_ranks(ranks: Callable, tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """From the name of one of `rank_cases.RUNS` to the folder of its logs. Each is run once."""

    @functools.cache
    def logs(name: str) -> Path:
        folder = tmp_path_factory.mktemp("ranks")
        ranks(2)(rank_cases.log, name, folder)
        return folder

    return logs
