"""The state of one seed that is required to resume its run."""

import dataclasses
import logging
from collections.abc import Sequence
from statistics import fmean

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.base import TruncatedEpisodes
from plywise.config.run_config import RunConfig
from plywise.core.sharding import get_first_replica
from plywise.evaluation.elo import OpponentPool
from plywise.evaluation.results import Evaluation
from plywise.evaluation.significance import compute_standard_error
from plywise.inference.policy import Policy
from plywise.storage.run_directory import RunDirectory
from plywise.training.builder import TrainingComponents
from plywise.training.dataset_prefill import prefill_replay
from plywise.training.monitoring.agent_returns import AgentReturnTracker
from plywise.training.monitoring.episode_statistics import EpisodeTracker
from plywise.training.monitoring.episode_summary import (
    EpisodeProgress,
    EpisodeSummary,
    StepOutcomes,
    summarise_iterations,
)
from plywise.training.policy_selection import Candidate, Selection
from plywise.training.seed_batches import Lane
from plywise.training.train_state import TrainState

logger = logging.getLogger("plywise")


@dataclasses.dataclass
class Counters:
    """The progress counters of a run. Checkpoints store those in `schema.COUNTER_KEYS`."""

    steps: int = 0
    previous_steps: int = 0
    """The step count before the last iteration."""
    iterations: int = 0
    """The number of completed iterations."""
    updates: int = 0
    dataset_steps: int = 0
    """The number of transitions loaded from an offline dataset."""
    seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    eval_steps: int | None = None
    eval_return: float | None = None
    confirmed_until: float | None = None
    """The value of `until` that the last evaluation confirmed, if any."""
    confirmation_attempts: int = 0
    lowest_return: float | None = None
    """The minimum return of all evaluation episodes so far."""
    training_return: float | None = None
    """The most recent `train/mean_return`."""
    masked: list[int] = dataclasses.field(default_factory=list)
    """The indices of the action mask that have ever been false."""
    workers: int = 0
    """The number of cluster workers, or 0 without a cluster."""
    restarts: int = 0
    """The number of changes to `workers`. Each restarts collection with a new seed."""
    # The counter values when the last metrics row was written.
    row_steps: int = 0
    row_updates: int = 0
    row_seconds: float = 0.0


class RunState:
    """The `TrainState` of one seed, and its counters, statistics and policy selection on the host.

    A host collector or a remote replay buffer in `components` holds its own state, so those
    components serve only one seed.
    """

    train_state: TrainState

    def __init__(
        self,
        config: RunConfig,
        components: TrainingComponents,
        run_directory: RunDirectory,
        lane: Lane,
    ):
        self.config, self.components = config, components
        self.run_directory, self.lane = run_directory, lane
        replay_size = (
            components.schedule.sampling.replay_size if components.schedule.sampling else 0
        )
        self.remote_collector = components.cluster.collector if components.cluster else None
        """The collector if it runs on a cluster, and otherwise None."""
        envs_per_worker = self.remote_collector.envs_per_worker if self.remote_collector else []
        self.episode_tracker = EpisodeTracker(
            config.run_options.num_envs, replay_size, config.run_options.log_info, envs_per_worker
        )
        self.agent_return_tracker = (
            AgentReturnTracker(components.spec.multi_agent_codec, config.run_options.num_envs)
            if components.spec.agents
            else None
        )
        self.opponent_pool = OpponentPool()
        self.counters = Counters(workers=len(envs_per_worker))
        self.metric_sums = np.zeros(components.learner.metric_layout.width)
        """The sums of the learner's metrics over the updates since the last metrics row."""
        self.selection = Selection()
        self.run_record: dict[str, object] = {}
        """The contents of run.json."""
        self.checkpoint_rows: str | None = None
        """The metrics up to the checkpoint, from `MetricsWriter.get_checkpoint_rows`."""
        self.is_stopped_by_callback = False

    @property
    def policy(self) -> PyTree:
        """The policy state. It is valid only until the next iteration, which reuses its buffers."""
        return get_first_replica(self.train_state.agent.policy)

    @property
    def is_competitive(self) -> bool:
        declared_value = self.config.run_options.competitive
        return (
            bool(self.agent_return_tracker and self.agent_return_tracker.is_competitive)
            if declared_value is None
            else declared_value
        )

    @property
    def has_reached_target(self) -> bool:
        counters, until = self.counters, self.config.run_options.until
        if until is None or counters.confirmed_until is None:
            return False
        return counters.eval_steps == counters.steps and counters.confirmed_until >= until

    @property
    def is_training_complete(self) -> bool:
        return (
            self.counters.steps >= self.config.run_options.steps
            or self.has_reached_target
            or self.is_stopped_by_callback
        )

    def init(self) -> None:
        """Initialises a new run, applying any warm start and offline dataset."""
        components, seed = self.components, self.config.run_options.seed
        state = components.init_train_state(seed)
        if apply_warm_start := components.load_warm_start():
            state = state._replace(agent=apply_warm_start(state.agent))
        if dataset := components.load_dataset():
            state = prefill_replay(components, state, dataset)
            self.counters.dataset_steps = len(dataset.reward)
        if offline := components.offline:
            state = state._replace(agent=offline.observe_dataset(state.agent))
        self.train_state = state
        self.start_collector(seed)
        if components.elo_evaluator:
            self.opponent_pool.add_opponent(self.policy, 0.0)

    def start_collector(self, seed: int) -> None:
        """Begins a new episode in every environment instance."""
        if collector := self.components.jax_collector:
            self.train_state = self.train_state._replace(collector=collector.init_state(seed))
        else:
            self.components.collector.start_collection(seed)

    def count_replay_transitions(self) -> int:
        if remote_replay := self.components.remote_replay:
            return remote_replay.count_rows()
        buffer, replay = self.components.learner.replay_buffer, self.train_state.replay
        return buffer.count_rows(replay) if buffer and replay else 0

    def copy_policy(self) -> Policy:
        """Returns the current policy with a copy of its weights, which updates do not overwrite."""
        weights = jax.device_put(self.policy, may_alias=False)
        return self.components.policy.replace_weights(
            weights, self.counters.steps, list(self.counters.masked)
        )

    def describe_latest(self) -> dict[str, object]:
        counters = self.counters
        return {"steps": counters.steps, "version": counters.updates, "masked": counters.masked}

    def make_candidate(self, returns: list[float]) -> Candidate:
        """Returns a copy of the current policy, which has scored `returns`."""
        weights = jax.tree.map(np.array, self.policy)
        return Candidate(weights, self.describe_latest(), returns)

    def get_lowest_return(self, returns: list[float]) -> float:
        """Returns the minimum of `returns` and all earlier evaluation returns."""
        previous_min_return = self.counters.lowest_return
        return min(returns) if previous_min_return is None else min(previous_min_return, *returns)

    def get_episode_progress(self) -> EpisodeProgress[NDArray]:
        agent_returns = self.agent_return_tracker.running if self.agent_return_tracker else None
        return self.episode_tracker.get_progress(agent_returns)

    def summarise_outcomes(
        self, outcomes: Sequence[StepOutcomes[NDArray]]
    ) -> tuple[EpisodeProgress[NDArray], EpisodeSummary[NDArray]]:
        """Summarises the `outcomes` of the next iterations on the host, and changes no state."""
        return summarise_iterations(
            self.components.spec,
            self.get_episode_progress(),
            jax.tree.map(lambda *parts: np.concatenate(parts), *outcomes),
            len(outcomes),
            self.remote_collector.envs_per_worker if self.remote_collector else (),
        )

    def get_training_return(self) -> float | None:
        """Returns the mean episode return since the last row, or else the last logged mean."""
        episode_count, return_sum, _ = self.episode_tracker.unreported
        return float(return_sum / episode_count) if episode_count else self.counters.training_return

    def record_evaluation(
        self, result: Evaluation, selection: Selection, is_confirmed: bool
    ) -> None:
        """Stores `result` and `selection`. The caller must then write the best policy file."""
        counters, self.selection = self.counters, selection
        counters.eval_steps, counters.eval_return = counters.steps, result.mean
        counters.lowest_return = self.get_lowest_return(result.returns)
        until = self.config.run_options.until
        counters.confirmed_until = until if is_confirmed else None
        counters.confirmation_attempts += until is not None and result.mean >= until

    def clear_scores(self) -> None:
        counters, self.selection = self.counters, self.selection._replace(best=None)
        counters.eval_steps = counters.eval_return = None
        counters.confirmed_until = counters.lowest_return = None

    def make_summary(self) -> dict[str, object]:
        """Returns the contents of summary.json."""
        counters, best_candidate = self.counters, self.selection.best
        names = ("steps", "updates", "seconds", "compile_seconds", "eval_seconds", "eval_steps")
        return {name: getattr(counters, name) for name in (*names, "eval_return")} | {
            "best_steps": best_candidate and best_candidate.metadata["steps"],
            "best_return": best_candidate and fmean(best_candidate.returns),
            "best_standard_error": best_candidate
            and compute_standard_error(best_candidate.returns),
            "until": self.config.run_options.until,
            "reached": self.has_reached_target,
            # A run that was stopped during its final evaluation has all its steps but is
            # unfinished.
            "finished": self.is_training_complete and counters.row_steps == counters.steps,
        }

    @property
    def behaviour_version(self) -> int:
        """The update count of the policy that is currently collecting transitions."""
        latest_version = self.counters.updates
        return (
            self.remote_collector.get_behaviour_version(latest_version)
            if self.remote_collector
            else latest_version
        )

    def truncate_episodes(self, truncated_episodes: TruncatedEpisodes) -> None:
        """Ends `truncated_episodes` in the replay buffer and in the episode statistics."""
        logger.warning(
            "%d episodes in progress count as truncated: %s",
            truncated_episodes.env_mask.sum(),
            truncated_episodes.reason,
        )
        if remote_replay := self.components.remote_replay:
            remote_replay.truncate_episodes(truncated_episodes)
        elif buffer := self.components.learner.replay_buffer:
            env_mask, observation, action_mask, _ = truncated_episodes
            truncate_replay = jax.jit(buffer.truncate, donate_argnums=0)
            replay = truncate_replay(self.train_state.replay, env_mask, observation, action_mask)
            self.train_state = self.train_state._replace(replay=replay)
        transition_count = self.counters.iterations * self.components.transitions_per_iteration
        self.episode_tracker.end_episodes(
            truncated_episodes.env_mask, transition_count, self.behaviour_version
        )
        if self.agent_return_tracker:
            self.agent_return_tracker.end_episodes(truncated_episodes.env_mask)
