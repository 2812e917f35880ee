"""Trains only the critic at first, because an untrained one would degrade a pretrained actor."""

import logging
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from plywise.agents import registry
from plywise.agents.offline.actor_transfer import ACTOR_TRANSFERS, ActorTransfer
from plywise.config.run_config import RunConfig
from plywise.core.agent import AgentState, Schedule
from plywise.core.errors import UnusedOptionError

logger = logging.getLogger("plywise")


class CriticWarmup(NamedTuple):
    transfer: ActorTransfer
    update_count: int

    def freeze_actor(
        self, first_update: Array | np.integer, state: AgentState, previous_state: AgentState
    ) -> AgentState:
        """Reverts the actor of an iteration that started at `first_update`, within the warm-up."""
        is_frozen = jnp.asarray(first_update) < np.uint32(min(self.update_count, 2**32 - 1))
        return self.transfer.freeze_actor(is_frozen, state, previous_state)


def make_critic_warmup(config: RunConfig, schedule: Schedule) -> CriticWarmup | None:
    """Implements the option `critic_warmup_steps`, or raises `OptionError` if it cannot apply."""
    if not (steps := config.run_options.critic_warmup_steps):
        return None
    if (name := registry.get_algorithm_name(config.algorithm)) not in ACTOR_TRANSFERS:
        raise UnusedOptionError(
            "critic_warmup_steps", f"on {name}, but only on {' and '.join(ACTOR_TRANSFERS)}"
        )
    total_steps = config.planned_steps or config.run_options.steps
    # A dataset counts towards `warmup_steps`.
    frozen_steps = steps + schedule.warmup_steps * (config.run_options.data is None)
    if total_steps <= frozen_steps:
        logger.warning(
            "critic_warmup_steps=%d freezes the actor until step %d, so it is not trained in "
            "steps=%d; increase steps or lower critic_warmup_steps",
            steps,
            frozen_steps,
            total_steps,
        )
    return CriticWarmup(ACTOR_TRANSFERS[name], round(steps * schedule.updates_per_step))
