"""The options of `record`."""

import dataclasses

from plywise.core.errors import UsageError
from plywise.core.options import Options, option, override_default
from plywise.evaluation.results import EvaluationOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordOptions(Options):
    steps: int | None = option(
        None, "number of transitions to record; the last episode is truncated to fit", low=1
    )
    episodes: int | None = option(
        None, "number of complete episodes to record, instead of steps", low=1
    )
    seed: int = override_default(EvaluationOptions, "seed", 0)
    deterministic: bool = override_default(EvaluationOptions, "deterministic", True)
    num_envs: int | None = option(
        None, "number of episodes that run in parallel; if unset, up to 32", low=1
    )
    max_steps: int | None = override_default(EvaluationOptions, "max_steps", None)
    workers: int = override_default(EvaluationOptions, "workers", 0)
    step_timeout: float | None = override_default(EvaluationOptions, "step_timeout", None)
    overwrite: bool = option(False, "replaces an existing dataset at out")

    def validate_combination(self) -> None:
        if (self.steps is None) == (self.episodes is None):
            raise UsageError(
                "record requires either steps or episodes, got "
                f"steps={self.steps} and episodes={self.episodes}"
            )
