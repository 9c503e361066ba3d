"""What has been reported: the one report that `last_report()` gives, and the faults told once."""

from .report import Finding, Report

_report: Report | None = None


def last_report() -> Report | None:
    """The report of the latest autograd error or check, or None before any."""
    return _report


def publish(report: Report) -> None:
    global _report
    _report = report


def untold(findings: tuple[Finding, ...], told: set[object], model: object) -> tuple[Finding, ...]:
    """The findings that are not in `told`, to which they are added. Each model is told once."""
    keys = [(f.kind, f.culprit and f.culprit.user_frame.source.strip(), model) for f in findings]
    fresh = tuple(f for f, key in zip(findings, keys, strict=True) if key not in told)
    told.update(keys)
    return fresh
