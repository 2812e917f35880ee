"""Formats durations and counts for reports and command output."""


def format_duration(seconds: float) -> str:
    """Formats `seconds` in the largest unit (h, min or s) that gives a value of at least 2."""
    for unit_seconds, unit in ((3600, "h"), (60, "min")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
