"""How each tensor's updates were rounded, as far as the weights show it."""

import functools
from typing import Literal

import numpy as np

from precisionwrap.diagnostics.formats import HALVES
from precisionwrap.diagnostics.run import Run, Series
from precisionwrap.optim.lost import Tally

# drops: small updates are lost. drifts: weights are pushed one way. keeps: updates survive on average.
Verdict = Literal["drops", "drifts", "keeps", "unclear"]

_SIGMAS = 3.5  # how far beyond chance a lack of jumps must be
_FEWEST_COARSE = 100  # sampled updates that it takes to show a drift
_FEWEST_JUMPS = 3  # that it takes to show that rounding makes up for anything


@functools.lru_cache(maxsize=1)  # several checks of one run ask for them
def verdicts(run: Run) -> dict[str, Verdict]:
    """For each tensor that an optimizer holds."""
    measured = {number: _measured(run, number) for number in {record.optimizer for record in run.records}}
    return {name: _verdict(s, measured[s.optimizer]) for name, s in run.tensors.items() if s.held}


def tally_of(run: Run, optimizer: int) -> Tally:
    """Over all steps. Ranks are averaged, since replicas would count the same evidence many times."""
    tallies = [r.tally for r in run.records if r.optimizer == optimizer and r.tally]
    total = np.nansum(tallies, axis=0) if tallies else np.zeros(len(Tally._fields))
    return Tally(*(total / len(run.ranks)).tolist())


def _verdict(series: Series, measured: Verdict) -> Verdict:
    if series.spec.stored == "float64":
        return "keeps"
    if series.rounding == "nearest":
        return "drops"
    if series.spec.stored in HALVES:
        return measured
    # A policy rounds float32 to nearest. An optimizer of unknown make may not.
    return "drops" if series.rounding == "unbiased" else "unclear"


def _measured(run: Run, optimizer: int) -> Verdict:
    """The verdict on the 16-bit weights of an optimizer whose arithmetic is not torch's own."""
    kept = [r.keeps_remainders for r in run.records if r.optimizer == optimizer and r.tally]
    if sum(kept) > len(kept) / 2:
        return "keeps"
    tally = tally_of(run, optimizer)
    if tally.drifts and tally.coarse >= _FEWEST_COARSE:
        return "drifts"
    if not tally.falls_short:
        return "keeps" if tally.jumps >= _FEWEST_JUMPS else "unclear"
    chance = (tally.jumps_due + tally.jumps) ** 0.5
    return "drops" if tally.jumps_due - tally.jumps > _SIGMAS * chance else "unclear"
