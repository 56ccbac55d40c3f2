"""The doctor's report."""

from dataclasses import dataclass
from pathlib import Path

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.checks.updates import lost_counts
from precisionwrap.diagnostics.names import by_layer, count, grouped
from precisionwrap.diagnostics.pages import plots
from precisionwrap.diagnostics.pages.render import render
from precisionwrap.diagnostics.pages.terminal import paragraph
from precisionwrap.diagnostics.run import Run
from precisionwrap.errors import some

_SHOWN = 4


@dataclass
class Report:
    run: Run
    script: str
    findings: list[Finding]
    problems: list[str]  # why the run is incomplete
    notes: list[str]

    @property
    def headline(self) -> str:
        found = count(len(self.findings), "finding") if self.findings else "No findings"
        return f"{found} in {count(self.run.steps, 'step')} of {self.script}"

    def text(self, page: Path) -> str:
        lines = ["", paragraph(f"{self.headline} ({self._setup()})")]
        for number, finding in enumerate(self.findings, 1):
            lines += ["", f"{number}. {finding.code} ({finding.severity})", paragraph(finding.message, "", 3)]
            if finding.tensors:
                lines.append(paragraph(some(grouped(finding.tensors), _SHOWN), "where:   ", 3))
            lines.append(paragraph(finding.fix, "by hand: ", 3))
            lines.append(paragraph(finding.policy_fix, "policy:  ", 3))
            # Code is never wrapped, so that it can be pasted.
            lines += [" " * 14 + line for line in self._new_lines(finding)]
        lines += ["", *(paragraph(note, "Note: ") for note in self.notes), f"Report: {page}"]
        return "\n".join(lines)

    def html(self) -> str:
        return render(
            "doctor.html",
            report=self,
            setup=self._setup(),
            cards=[
                (finding, grouped(finding.tensors), self._new_lines(finding)) for finding in self.findings
            ],
            shown=_SHOWN,
            notes=self.notes,
            loss=plots.LineChart({"": self.run.loss}),
            grad_norm=plots.LineChart({"": self.run.grad_norm}),
            lost_shares=self._lost_shares(),
        )

    def _new_lines(self, finding: Finding) -> list[str]:
        """The code of a finding's fix, less what an earlier finding has shown."""
        earlier = self.findings[: self.findings.index(finding)]
        return [line for line in finding.lines if not any(line in other.lines for other in earlier)]

    def _setup(self) -> str:
        run, setup = self.run, self.run.setup
        specs = [series.spec for series in run.tensors.values()]
        if not specs:
            return count(run.world, "rank")
        stored, compute = (
            " and ".join(sorted({getattr(s, key) for s in specs})) for key in ("stored", "compute")
        )
        backend = "" if setup["backend"] == "none" else f"{setup['backend']}, "
        return (
            f"{backend}{count(run.world, 'rank')} on {setup['device']}, {setup['optimizer']}, "
            f"stored in {stored}, computed in {compute}"
        )

    def _lost_shares(self) -> dict[str, float]:
        """For each layer, the share of its sampled updates that were rounded away."""
        counts = lost_counts(self.run)
        return {
            layer: sum(counts[name][0] for name in names) / sum(counts[name][1] for name in names)
            for layer, names in by_layer(counts).items()
        }
