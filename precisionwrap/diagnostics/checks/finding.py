"""A finding, and the codes that it may have."""

from dataclasses import dataclass, field
from typing import Any

# In order of harm, which is the order of the report.
# error: another model is trained. warning: precision is lost. note: only time is.
CODES = {
    "non-finite": "error",
    "stale-optimizer": "error",
    "replica-drift": "error",
    "clip-before-unscale": "error",
    "lost-updates": "error",
    "underflow": "error",
    "detached-gather": "error",
    "local-clip": "error",
    "stalled-average": "error",
    "stalled-compute-weights": "warning",
    "low-precision-sum": "warning",
    "low-precision-loss": "warning",
    "low-precision-buffer": "warning",
    "low-precision-norm": "warning",
    "grad-layout": "note",
}


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    tensors: list[str] = field(default_factory=list)  # or modules, or call sites
    evidence: dict[str, Any] = field(default_factory=dict)
    # A check leaves these to `advice`.
    fix: str = ""
    policy_fix: str = ""
    lines: tuple[str, ...] = ()  # what to write in the script to get that policy

    @property
    def severity(self) -> str:
        return CODES[self.code]

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "tensors": self.tensors,
            "evidence": self.evidence,
            "fix": self.fix,
            "policy_fix": "\n".join([self.policy_fix, *self.lines]),
        }
