"""Which rank's warnings a recipe shows."""

import warnings

import pytest
import torch
import transformers

from precisionwrap.tools import Group, RankWarning, warn
from recipes.launch.start import _one_voice


@pytest.mark.parametrize(("rank", "shown"), [(0, ["common", "its own"]), (1, ["its own"])])
def test_any_rank_shows_a_warning_whose_cause_is_its_own(rank, shown, monkeypatch):
    for setting in ("set_verbosity_error", "disable_progress_bar"):  # they would outlast the test
        monkeypatch.setattr(transformers.logging, setting, lambda: None)
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        _one_voice(Group(torch.device("cpu"), rank, 2)),
    ):
        warn("common")
        warn("its own", RankWarning)
    assert [str(warning.message) for warning in seen] == shown
