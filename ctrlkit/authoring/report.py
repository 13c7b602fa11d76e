"""What a contract check found."""

from dataclasses import dataclass
from typing import Literal

from ctrlkit.core.terminal import format_table

Status = Literal["ok", "advice", "failed"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class CheckReport:
    subject: str
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        """Advice doesn't count against an attribute."""
        return all(finding.status != "failed" for finding in self.findings)

    def __str__(self) -> str:
        rows = [(finding.check, finding.status, finding.detail) for finding in self.findings]
        verdict = "passed" if self.passed else "failed"
        return f"{self.subject} {verdict}.\n{format_table(('check', 'result', 'detail'), rows)}"
