"""The calls of FSDP's units that a backward may come back to.

A *round* is the time up to the end of a backward that reaches a unit. FSDP must gather a unit once for each call
that a round's backward *enters*, that is, reaches anything that the call has computed.
"""

from dataclasses import dataclass, field

from precisionwrap.backends.edits import Mark
from precisionwrap.plan.plan import Unit
from precisionwrap.shards.shard import Shard


@dataclass(eq=False)
class Call:
    """One forward of one unit."""

    unit: Unit
    outer: "Call | None"  # the call that this one was made from
    made_in: int  # the round
    time: int  # by the clock of `Changes`
    entered_in: int | None = None  # the latest round whose backward has entered it
    marks: list[Mark] = field(default_factory=list)  # of the gathered weights, as the call began
    frozen: list[Shard] = field(
        default_factory=list
    )  # on FSDP1, the trainable weights that were frozen for it


class Calls:
    def __init__(self) -> None:
        self.running: list[Call] = []  # outermost first
        self.round = 0
        self.entered: set[Unit] = set()  # the units that this round's backward has entered
        self.latest: dict[Unit, Call] = {}  # each unit's latest call with gradients on

    def begin(self, unit: Unit, time: int, has_grad: bool) -> Call:
        call = Call(unit, self.running[-1] if self.running else None, self.round, time)
        self.running.append(call)
        if has_grad:
            self.latest[unit] = call
        return call

    def end(self, unit: Unit) -> Call | None:
        """`None` if the unit raised before its call could begin."""
        return self.running.pop() if self.running and self.running[-1].unit is unit else None

    def needs_gather(self, call: Call) -> bool:
        # A call that is still running has its weights: it is differentiating its own work.
        return call.entered_in != self.round and call not in self.running

    def note_entered(self, call: Call) -> None:
        call.entered_in = self.round
        self.entered.add(call.unit)

    def next_round(self) -> None:
        self.round, self.entered = self.round + 1, set()
