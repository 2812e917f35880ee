"""Options that the offline agents share."""

import dataclasses
from typing import ClassVar

from plywise.agents.components.options import CuriosityOptions
from plywise.agents.off_policy.options import TDOptions
from plywise.agents.options import ReplayOptions
from plywise.core.agent import AgentRequirements, AlgorithmFamily
from plywise.core.option_conditions import is_set
from plywise.core.options import option, override_default

_COLLECTION_CONSTANTS = (
    {name: x for name, x in ReplayOptions().to_dict().items() if name != "batch_size"}
    | CuriosityOptions().to_dict()
    | {"warmup_steps": 0, "updates_per_step": 1.0, "recency_steps": 0}
    | {"her": False, "her_fraction": TDOptions.her_fraction, "demonstration_fraction": 0.0}
)
"""The values of the options of online collection. A step of an offline run is one update."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineOptions(TDOptions, fixed=_COLLECTION_CONSTANTS):
    family: ClassVar[AlgorithmFamily | None] = None
    requirements: ClassVar[AgentRequirements] = AgentRequirements(data_source="dataset")
    run_defaults: ClassVar[dict[str, object]] = {"updates": 20_000, "eval_every": 10_000}

    hidden_sizes: tuple[int, ...] = override_default(TDOptions, "hidden_sizes", (128, 128))
    batch_size: int = override_default(TDOptions, "batch_size", 256)
    learning_rate: float = override_default(TDOptions, "learning_rate", 2e-3)
    learning_rate_half_life: int = override_default(TDOptions, "learning_rate_half_life", 6000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineCriticOptions(OfflineOptions):
    """Options of an offline agent that learns Q-values."""

    hidden_sizes: tuple[int, ...] = override_default(TDOptions, "hidden_sizes", (64, 64))
    batch_size: int = override_default(TDOptions, "batch_size", 128)
    n_step: int = override_default(TDOptions, "n_step", 1)
    target_rate: float = override_default(TDOptions, "target_rate", 0.05)
    critics: int = option(
        2, "number of critics; their Q-values are reduced by the minimum", low=1, high=100
    )
    critic_layer_norm: bool = option(
        False,
        "applies layer normalisation in the critics, which limits extrapolation beyond the data",
        active_when=is_set("hidden_sizes", "without hidden layers"),
    )
