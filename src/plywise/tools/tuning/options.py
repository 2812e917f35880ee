"""Options of `tune` that are independent of the algorithm."""

import dataclasses
from typing import Literal

from plywise.core.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    trials: int = option(30, "total number of trials; the first uses the default options", low=1)
    seeds: int = option(1, "number of runs per trial, whose scores are averaged", low=1, high=256)
    confirm_seeds: int = option(
        5,
        "number of new seeds for comparing the best trial with the defaults; 0 disables it",
        low=0,
        high=256,
    )
    objective: Literal["final", "curve"] = option(
        "final",
        "the score: mean of metric over the last quarter of a run (final) or all of it (curve)",
    )
    metric: str = option(
        "eval/mean_return", "the metric to maximise; fqe/discounted_return without an environment"
    )
    prune: bool = option(
        False, "stop trials that score below the median early, which favours fast learning"
    )


MUTABLE_TUNE_OPTIONS = ("trials", "confirm_seeds")
"""Options that may change when a study resumes, because existing scores stay valid."""
