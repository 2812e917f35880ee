"""Evaluates a policy on complete episodes, each with its own seed."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from numpy.typing import NDArray

from plywise.core.devices import get_platform
from plywise.core.environment import VectorEnv
from plywise.core.errors import UsageError
from plywise.core.finite_checks import require_finite
from plywise.core.prng import Stream, derive_key, derive_seed, offset_key
from plywise.core.timestep import TimeStep
from plywise.envs.factory import EnvFactory
from plywise.envs.instance_subset import InstanceSubset
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.evaluation.action_selection import ActionSelector, SelectorCarry
from plywise.evaluation.function_policy import FunctionPolicy
from plywise.evaluation.jax_episodes import EpisodeInputs, JaxEpisodeLoop
from plywise.evaluation.observer import EvaluationObserver
from plywise.evaluation.opponents import (
    OpponentSource,
    PlayerInput,
    make_opponent,
    make_policy_player,
)
from plywise.evaluation.results import Evaluation, EvaluationOptions, WinDrawLoss
from plywise.evaluation.step_records import BatchResult, StepRecord, summarise_records
from plywise.inference.policy import Policy

DEFAULT_MAX_EPISODE_STEPS = 10_000


class Evaluator:
    """Runs batches of evaluation episodes, optionally against an opponent."""

    observer: EvaluationObserver | None = None

    def __init__(
        self,
        env_factory: EnvFactory,
        options: EvaluationOptions,
        opponent: OpponentSource | None,
        *,
        uses_tree_search: bool = False,
        shares_policy: bool = False,
    ):
        """If `options.plan` is set, `uses_tree_search` selects tree or width-based search.

        `shares_policy` states that other evaluators run the same policy. On a CPU they then share
        its compiled `act`, which is cheaper than compiling a loop for each.
        """
        env, self._options = env_factory.first_env, options
        self._spec = spec = env.spec
        if spec.agents:
            options.reject_inactive_options(["opening_moves"], "with simultaneous-move agents")
            if opponent is not None and options.team is None:
                team_names = ", ".join(spec.multi_agent_codec.teams)
                raise UsageError(
                    "opponent requires team, the team that the policy controls: one of "
                    f"{team_names}"
                )
        else:
            options.reject_inactive_options(["team"], "without simultaneous-move agents")
            if spec.players == 1 and (opponent is not None or options.opening_moves):
                raise UsageError(
                    f"{env_factory.name} has one player, so it supports neither opponent nor "
                    "opening_moves"
                )
        if spec.agents or spec.players > 1 or options.plan:
            options.reject_inactive_options(
                ["drop_observations"], "with plan, or with multiple players"
            )
        has_opponent = spec.players > 1 or options.team is not None
        if opponent != "rollouts":
            options.reject_inactive_options(["rollouts"], "unless the opponent is rollouts")
        self._needs_search_bridge = (options.plan and uses_tree_search) or (
            opponent == "rollouts" and not spec.agents
        )
        search_bridge = env_factory.search_bridge if self._needs_search_bridge else None
        self.search_bridge, self._opponent = search_bridge if options.plan else None, None
        if has_opponent:
            self._opponent = make_opponent(
                opponent or "random", env_factory, search_bridge, options.rollouts
            )
        self._team_indices = (
            None
            if options.team is None
            else spec.multi_agent_codec.get_member_indices(options.team)
        )
        if self._team_indices and len(self._team_indices) == len(spec.agents):
            raise UsageError(
                f"team {options.team} contains all agents, which leaves none for the opponent; "
                f"specify one agent, such as {spec.agents[0]}"
            )
        self._team_mask = None
        if self._team_indices:
            columns = spec.multi_agent_codec.action_columns
            self._team_mask = np.zeros(sum(map(len, columns)), bool)
            self._team_mask[np.concatenate([columns[index] for index in self._team_indices])] = True
        self._opponent_policy = opponent if isinstance(opponent, Policy) else None
        # The minimax solution is a table on the host.
        self._may_compile_loop = opponent != "perfect" and not (
            shares_policy and get_platform() == "cpu"
        )
        self._jax_loops: dict[bool, JaxEpisodeLoop] = {}
        """Keyed by `deterministic`."""
        # All batches have the same size, because each size requires a compilation.
        fixed_size = env_factory.batched_envs and env_factory.batched_envs.fixed_size
        batch_count = -(-options.episodes // min(options.num_envs, fixed_size or options.num_envs))
        self._batch_size = -(-options.episodes // batch_count)
        self.env_factory, self._worker_count = env_factory, env_factory.workers
        self._uses_width_search = options.plan and not uses_tree_search
        self.deterministic = options.deterministic
        if self._uses_width_search:
            options.reject_inactive_options(
                ["deterministic", "log_info"], "on a width-based search"
            )
            self._simulator = env_factory.make_simulator(self._batch_size)
        else:
            self.vector_env = self._make_vector_env()
        self.max_steps = options.max_steps or env_factory.get_step_limit(DEFAULT_MAX_EPISODE_STEPS)

    def _make_vector_env(self) -> VectorEnv:
        return self.env_factory.make_vector_env(
            self._batch_size, searchable=bool(self._needs_search_bridge)
        )

    def sync_worker_count(self, training_factory: EnvFactory) -> None:
        """Uses the worker count of `training_factory`, which can rise for a slow environment."""
        if training_factory.workers != self._worker_count:
            self._worker_count = self.env_factory.workers = training_factory.workers
            self.env_factory.has_local_instances = training_factory.has_local_instances
            self.vector_env = self._make_vector_env()

    def __call__(
        self,
        policy: Policy | FunctionPolicy,
        seed: int,
        error_context: str,
        on_step: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """Evaluates `policy` on the episodes of `seed`, calling `on_step` before each step.

        A compiled loop calls it a few times per second instead.
        """
        episode_count, batch_results = (
            self._options.episodes,
            self.run_episode_batches(policy, seed, error_context, on_step),
        )
        returns, lengths, truncated, game_hashes, agent_returns, final_info = (
            np.concatenate(parts)[:episode_count] for parts in zip(*batch_results, strict=True)
        )
        if self._team_indices is not None:
            returns = agent_returns[:, self._team_indices].sum(1)
        result = Evaluation(returns.tolist(), lengths.tolist(), int(truncated.sum()), policy.steps)
        if info_means := {
            key: float(np.nanmean(values, dtype=np.float64))
            for key, values in zip(self.env_factory.info_keys, final_info.T, strict=False)
            if not np.isnan(values).all()
        }:
            result = dataclasses.replace(result, final_info=info_means)
        if self._spec.agents:
            teams = self._spec.multi_agent_codec.teams.items()
            return dataclasses.replace(
                result,
                agent_returns=dict(zip(self._spec.agents, agent_returns.T.tolist(), strict=True)),
                team_returns={
                    team: agent_returns[:, agent_indices].sum(1).tolist()
                    for team, agent_indices in teams
                },
            )
        if self._opponent is None:
            return result
        results_by_order = {
            name: WinDrawLoss(
                *(int((np.sign(returns[order_index::2]) == sign).sum()) for sign in (1, 0, -1))
            )
            for order_index, name in enumerate(("first", "second"))
        }
        return dataclasses.replace(
            result, seats=results_by_order, distinct_games=len(set(game_hashes.tolist()))
        )

    def run_episode_batches(
        self,
        policy: Policy | FunctionPolicy,
        seed: int,
        error_context: str,
        on_step: Callable[[], None],
        batch_slice: slice = slice(None),
    ) -> list[BatchResult]:
        """Returns one result of `_run_episode_batch` for each batch in `batch_slice`."""
        # Episodes are chosen in advance and run to completion. Keeping those that finish first
        # would bias the result towards short episodes.
        run_batch = (
            self._run_width_search_batch if self._uses_width_search else self._run_episode_batch
        )
        return [
            run_batch(
                policy,
                seed,
                np.arange(start_index, start_index + self._batch_size),
                error_context,
                on_step,
            )
            for start_index in range(0, self._options.episodes, self._batch_size)[batch_slice]
        ]

    def _run_width_search_batch(
        self,
        policy: Policy | FunctionPolicy,
        seed: int,
        episode_indices: np.ndarray,
        error_context: str,
        on_step: Callable[[], None],
    ) -> BatchResult:
        """Runs one batch with a width-based planner."""
        from plywise.evaluation.planner_evaluator import run_planner_episodes

        active_indices = episode_indices[episode_indices < self._options.episodes]
        seeds = [
            derive_seed(seed, Stream.EVALUATION_EPISODES, episode_index)
            for episode_index in active_indices
        ]
        results = run_planner_episodes(
            policy, self._simulator, seeds, self.max_steps, error_context, on_step, self.observer
        )
        return BatchResult(*results, active_indices, *[np.zeros((len(active_indices), 0))] * 2)

    def _run_episode_batch(
        self,
        policy: Policy | FunctionPolicy,
        seed: int,
        episode_indices: np.ndarray,
        error_context: str,
        on_step: Callable[[], None],
    ) -> BatchResult:
        """Runs the episodes in `episode_indices` in parallel."""
        seeds = [
            derive_seed(seed, Stream.EVALUATION_EPISODES, episode_index)
            for episode_index in episode_indices
        ]
        if isinstance(self.vector_env, InstanceSubset):
            self.vector_env.first_index = int(episode_indices[0])
        time_step = self.vector_env.reset(seeds)
        inputs = EpisodeInputs(
            # The policy moves first in even episodes, regardless of the first player's id.
            ((time_step.player + episode_indices) % self._spec.players).astype(np.int32),
            derive_key(seed, Stream.COLLECTION, episode_indices[0]),
            derive_key(seed, Stream.OPPONENT, episode_indices[0]),
        )
        active_mask = episode_indices < self._options.episodes
        policy_carry, opponent_carry = (
            x.agent.init_carry(len(seeds)) if isinstance(x, Policy) else None
            for x in (policy, self._opponent_policy)
        )
        carry = SelectorCarry(
            policy_carry,
            opponent_carry,
            time_step.observation if self._options.drop_observations else None,
        )
        if self.observer:
            self.observer.on_reset(
                seeds[0], int(inputs.policy_players[0]), time_step, self.vector_env.get_states()
            )
        if isinstance(policy, Policy) and (loop := self.get_jax_loop(policy)):
            arguments = loop.make_arguments(policy.weights, inputs, active_mask, carry)
            records, truncated = loop.run_episodes(
                *arguments, self.max_steps, error_context, on_step
            )
        else:
            records, truncated = self._run_host_loop(
                policy, inputs, active_mask, carry, time_step, error_context, on_step
            )
        return summarise_records(records, episode_indices, truncated)

    def _make_selector(self, policy: Policy | FunctionPolicy) -> ActionSelector:
        if isinstance(policy, Policy):
            player = make_policy_player(policy, self.search_bridge)
            mark_missing = policy.mark_missing_observations
        else:
            player, mark_missing = policy.make_player(self.vector_env), None
        return ActionSelector(self._options, player, self._opponent, self._team_mask, mark_missing)

    def get_jax_loop(self, policy: Policy) -> JaxEpisodeLoop | None:
        """Returns the compiled loop for `policy`, or None if each step must run from Python."""
        if self.observer or not (
            self._may_compile_loop and isinstance(self.vector_env, JaxVectorEnv)
        ):
            return None
        loop = self._jax_loops.get(self.deterministic)
        if loop is None or loop.agent is not policy.agent:
            loop = self._jax_loops[self.deterministic] = JaxEpisodeLoop(
                self.vector_env,
                self._make_selector(policy),
                policy.agent,
                self._opponent_policy,
                self.search_bridge,
                explore=not self.deterministic,
            )
        return loop

    def _run_host_loop(
        self,
        policy: Policy | FunctionPolicy,
        inputs: EpisodeInputs,
        active_mask: NDArray[np.bool_],
        carry: SelectorCarry,
        time_step: TimeStep,
        error_context: str,
        on_step: Callable[[], None],
    ) -> tuple[StepRecord[NDArray], NDArray[np.bool_]]:
        """Returns the records, [time, batch], and which episodes were active at `max_steps`."""
        selector, generator = (
            self._make_selector(policy),
            np.random.default_rng(inputs.generator_key),
        )
        has_raw_actions = isinstance(policy, FunctionPolicy) and not self._opponent
        records: list[StepRecord[NDArray]] = []
        for step_index in range(self.max_steps):
            on_step()
            key = (
                None
                if self.deterministic
                else offset_key(inputs.sampling_key, np.int64(step_index))
            )
            player_input = PlayerInput(
                time_step, active_mask, self.vector_env.get_states(), error_context, key
            )
            actions, carry = selector.select_actions(
                carry, player_input, inputs.policy_players, step_index, generator
            )
            actions = cast(NDArray, actions)
            time_step = self.vector_env.step(
                actions, active_mask, carry.policy if has_raw_actions else None
            )
            records.append(
                StepRecord.from_step(
                    self._spec, active_mask, inputs.policy_players, actions, time_step
                )
            )
            require_finite("reward", records[-1].reward, error_context)
            if self.observer:
                self.observer.on_step(actions, time_step, self.vector_env.get_states())
            active_mask = active_mask & ~(time_step.terminated | time_step.truncated)
            if not active_mask.any():
                break
        return jax.tree.map(lambda *rows: np.stack(rows), *records), active_mask
