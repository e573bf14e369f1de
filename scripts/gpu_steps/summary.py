"""The verdict on each step, and the text that reports them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .findings import Findings

PRINTED_CHARACTERS = 9000  # Of details. Some job runners return only the end of the output.


@dataclass
class Outcome:
    name: str
    status: str = "not run"  # Or: running, ok, partial, FAILED.
    seconds: float = 0
    ending: str = ""
    findings: Findings = field(default_factory=Findings)

    def conclude(self, exit_codes: Sequence[int | None]) -> None:
        """Sets the status from each process's exit code, which is None if its time ran out."""
        errors = sorted({code for code in exit_codes if code})
        out_of_time = None in exit_codes
        endings = [f"exit code {code}" for code in errors] + ["out of time"] * out_of_time
        self.ending = ", ".join(endings)
        if errors or self.findings.failures:
            self.status = "FAILED"
        elif out_of_time:
            self.status = "partial"
        else:
            self.status = "ok" if self.findings.complete else "FAILED"

    def __str__(self) -> str:
        detail = ", ".join(filter(None, [self.findings.counts, self.ending]))
        return f"{self.name:12} {self.status:7} {self.seconds:4.0f} s  {detail}".rstrip()

    def details(self) -> str:
        failures = (f"FAILED {name}\n{why}" for name, why in self.findings.failures.items())
        body = "\n\n".join(filter(None, [*failures, self.findings.notes]))
        return body and f"== {self.name} ==\n{body}\n\n"


def full_summary(outcomes: Sequence[Outcome]) -> str:
    return "\n".join([*map(str, outcomes), "", "".join(each.details() for each in outcomes)])


def short_summary(outcomes: Sequence[Outcome]) -> str:
    """The start of each step's details, then the verdicts, which must not scroll away."""
    details = list(filter(None, map(Outcome.details, outcomes)))
    each = PRINTED_CHARACTERS // max(len(details), 1)
    cut = (t if len(t) <= each else f"{t[:each]}\n[summary.txt has the rest]\n\n" for t in details)
    return "".join(cut) + "\n".join(map(str, outcomes))
