"""Options of `watch`."""

import dataclasses
from typing import Literal

from plywise.core.errors import UsageError
from plywise.core.options import Options, option, override_default
from plywise.evaluation.results import EvaluationOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class WatchOptions(Options):
    episodes: int = override_default(EvaluationOptions, "episodes", 1)
    seed: int = override_default(EvaluationOptions, "seed", 0)
    view: Literal["environment", "observation"] = option(
        "environment",
        "what to record: the environment's rendering, if it has one, or the observations",
    )
    search: bool = option(True, "show the search tree or plan beside each frame")
    fps: float | None = option(
        None,
        "frames per second; unset, the environment's rate, or 1 in a board game",
        low=0.1,
        high=50,
    )
    max_frames: int = option(
        600,
        "maximum frame count; a longer video keeps one step in 2, 4, 8 or more",
        low=2,
        high=100_000,
    )
    max_steps: int | None = override_default(EvaluationOptions, "max_steps", None)
    plan: bool | None = option(
        None, "search in the simulator; unset, on for alphazero, pi-iw and pi-hiw"
    )
    simulations: int | None = override_default(EvaluationOptions, "simulations", None)
    opening_moves: int = override_default(EvaluationOptions, "opening_moves", 0)
    rollouts: int = override_default(EvaluationOptions, "rollouts", EvaluationOptions.rollouts)
    drop_observations: float = override_default(EvaluationOptions, "drop_observations", 0.0)
    simulator: bool = option(False, "allow the opponent to clone a custom PettingZoo game")
    team: str | None = override_default(EvaluationOptions, "team", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 2 * self.episodes > self.max_frames:
            raise UsageError(
                f"max_frames must be at least 2 * episodes, got max_frames={self.max_frames} and "
                f"episodes={self.episodes}"
            )

    def to_evaluation_options(self, *, is_planner: bool) -> EvaluationOptions:
        """Returns the options of a single-instance evaluation. `plan` defaults to `is_planner`."""
        shared_options = {
            name: value
            for name, value in self.to_dict().items()
            if name in EvaluationOptions.get_names()
        }
        shared_options["plan"] = is_planner if self.plan is None else self.plan
        return EvaluationOptions(num_envs=1, **shared_options)
