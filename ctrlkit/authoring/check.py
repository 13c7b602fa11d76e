"""Runs the contract's rules on an attribute, or on all that a distribution registers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges, installed
from ctrlkit.authoring.rules import Rule, Status, finite_values, new_process, rules_for
from ctrlkit.core.terminal import format_table
from ctrlkit.errors import CtrlkitError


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


def check_attribute(attribute: Attribute) -> CheckReport:
    """Test an attribute object against the contract. In a test: `assert report.passed, report`."""
    try:
        gauge = Gauge(attribute)
    except CtrlkitError as error:
        return CheckReport(type(attribute).__name__, [Finding("required members", "failed", str(error))])
    return _report(gauge, rules_for(attribute))


def check_installed(name: str, settings: Mapping[str, Mapping[str, Any]] | None = None) -> list[CheckReport]:
    """Test an installed attribute, or each of a distribution's, in this process and in a new one."""
    registry = installed()
    reports, names = [], [name]
    if name not in registry.gauges and (package := find_package(name)):
        names = [each for each, gauge in registry.gauges.items() if gauge.package == package]
        faults = registry.faults[package]
        if not (names or faults):
            faults = [f"Plugin {package} registers no attribute. Call `register` in its hook."]
        if findings := [Finding("loading", "failed", each) for each in faults]:
            reports.append(CheckReport(f"Plugin {package}", findings))
        names = [each for each in names if registry.clashes.get(each) not in faults]
    return reports + [_report(g, [*rules_for(g.attribute), new_process]) for g in get_gauges(names, settings)]


def find_package(name: str) -> str | None:
    """The installed plugin of this name, spelt any way that pip allows, with or without `ctrlkit-`."""
    packages = {_canonical(package): package for package in installed().faults}
    return packages.get(_canonical(name)) or packages.get(_canonical(f"ctrlkit-{name}"))


def _canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _report(gauge: Gauge, rules: list[Rule]) -> CheckReport:
    gauge, findings = gauge.with_tokenizer(str.split), []
    for rule in rules:
        check = rule.__name__ if hasattr(gauge.attribute, rule.__name__) else rule.__name__.replace("_", " ")
        try:
            findings.append(Finding(check, *(rule(gauge) or ("ok", ""))))
        except CtrlkitError as error:
            findings.append(Finding(check, "failed", str(error)))
            # The other rules measure the same texts, and would only repeat this fault.
            if rule is finite_values:
                break
    return CheckReport(str(gauge), findings)
