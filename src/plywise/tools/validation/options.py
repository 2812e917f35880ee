"""Options and result types of `check`."""

import dataclasses
from typing import Literal, NamedTuple

from plywise.config.run_options import RunOptions
from plywise.core.options import Options, option, override_default

Level = Literal["ok", "note", "warning", "fault", "untried"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    steps: int = option(5000, "maximum number of random actions", low=1, high=10**7)
    seconds: float = option(5.0, "maximum duration of the random rollout, in seconds", above=0)
    seed: int = option(0, "seed of the random actions and the episode resets", low=0)
    simulator: bool = override_default(RunOptions, "simulator", False)


class Finding(NamedTuple):
    """The result of one check. The level "fault" is an error, and `remedy` is a suggested fix."""

    topic: str
    level: Level
    text: str
    remedy: str = ""


@dataclasses.dataclass(frozen=True)
class CheckResult:
    env: str
    findings: list[Finding]
    fits: list[str] = dataclasses.field(default_factory=list)
    """The algorithms that are compatible with the environment."""
    unfit: dict[str, str] = dataclasses.field(default_factory=dict)
    """The incompatible algorithms, each with its reason."""
    command: str | None = None
    """A suggested training command, to run after fixing any errors."""
    recommended_algorithm: str | None = None
    """The algorithm that `command` trains."""
    recommendation_reason: str | None = None

    @property
    def ok(self) -> bool:
        return all(finding.level != "fault" for finding in self.findings)

    def to_json(self) -> dict[str, object]:
        findings = [finding._asdict() for finding in self.findings]
        return {"ok": self.ok, **vars(self), "findings": findings}
