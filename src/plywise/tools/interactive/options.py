"""Options of `play`."""

import dataclasses
from typing import Literal

from plywise.core.options import Options, option, override_default
from plywise.evaluation.results import EvaluationOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayOptions(Options):
    seat: Literal["first", "second"] = option("first", "whether you move first or second")
    simulations: int | None = override_default(EvaluationOptions, "simulations", None)
    seed: int = option(0, "seed of the initial state, if it is random", low=0)
    thoughts: bool = option(True, "print the agent's search statistics for each move")
    simulator: bool = option(
        False, "allow replaying moves on a custom PettingZoo game; required by undo"
    )
