"""A trained policy, which maps raw observations to actions of the action space."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.agents import registry
from plywise.collectors.compiled_actor import CompiledActor, unpack_action
from plywise.config.resume_validation import read_verified_config
from plywise.config.run_config import make_options_metadata, restore_options
from plywise.core import pytree
from plywise.core.agent import Agent, Algorithm, unwrap_agent
from plywise.core.agent_protocols import SupportsActivations, SupportsMissingObservations
from plywise.core.errors import UnusedOptionError, UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.multi_agent_codec import ABSENT, ACTING
from plywise.core.options import validate_option
from plywise.core.prng import DUMMY_KEY, KeyData, wrap_key
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.types import JsonObject, NumpyOrJaxArray
from plywise.envs.adapters.gymnasium_env import get_observation_mask
from plywise.envs.simulators.search_bridge import SearchBridge
from plywise.inference.game_state import GameContext
from plywise.inference.greedy_policy import GreedyPolicy, make_greedy_policy
from plywise.storage import schema, system_info
from plywise.storage.fingerprints import check_network_fingerprint, compute_network_fingerprint
from plywise.storage.migrations import migrate_arrays
from plywise.storage.policy_file import read_policy
from plywise.storage.run_directory import RunDirectory, RunPath

if TYPE_CHECKING:
    from plywise.estimators.dynamics_model import Model

PolicySelector = Literal["best", "latest"]
MISSING_MASK_MESSAGE = (
    "this policy was trained with action masks and requires action_mask, true where legal"
)


class Policy:
    """A trained policy with frozen normalisers, which acts greedily by default."""

    def __init__(
        self, agent: Agent, spec: Spec, weights: PyTree, steps: int = 0, masked: Sequence[int] = ()
    ):
        self.agent, self.spec, self.weights = agent, spec, weights
        self.steps = steps
        """The number of environment steps of training."""
        self._masked = masked
        self._compiled_actors: dict[tuple[bool, bool], CompiledActor] = {}
        """Keyed by whether the actor samples, and whether it searches in a simulator."""
        self._greedy_policy: GreedyPolicy | None = None
        self._greedy_policy_weights: PyTree = None
        self._generator: np.random.Generator | None = None
        self._game_context: GameContext | None = None
        self._policies_by_simulations: dict[int, Policy] = {}
        self._init_carry = cache(agent.init_carry)
        self.reset()

    def __repr__(self) -> str:
        return f"<Policy of {type(unwrap_agent(self.agent)).__name__} after {self.steps:,} steps>"

    def replace_weights(self, weights: PyTree, steps: int, masked_actions: Sequence[int]) -> Policy:
        """Returns a copy with `weights`, from the same run. The copy shares the compiled code."""
        policy = copy.copy(self)
        policy.weights, policy.steps, policy._masked = weights, steps, masked_actions
        policy._policies_by_simulations = {}
        policy._generator = None
        policy.reset()
        return policy

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode. `seed` restarts the random stream that `act` samples from."""
        if seed is not None:
            self._generator = np.random.default_rng(validate_option("seed", seed, int, low=0))
        self._carry: PyTree = None
        self._last_observation: NDArray | None = None

    def act(
        self, observation: object, action_mask: object = None, *, deterministic: bool = True
    ) -> Any:
        """Returns the action for `observation`. `action_mask` is true where an action is legal.

        With `deterministic=False` it samples, as during collection in training. A policy trained
        with masks requires `action_mask`, unless the observation contains one. With several agents,
        the observation, mask and action are dicts keyed by any subset of the agents.

        An `observation` of None is missing: RPC acts on its own prediction, and other agents reuse
        the last observation.
        """
        key = None
        if not deterministic:
            self._generator = self._generator or np.random.default_rng()
            key = self._generator.integers(2**32, size=2, dtype=np.uint32)
        if self.spec.agents:
            masks = {} if action_mask is None else action_mask
            return self._act_for_agents(observation, masks, key)
        mask = encode_mask(self.spec, self._masked, observation, action_mask)
        if observation is not None:
            self._last_observation = encoded_observation = (
                self.spec.actor_observations.encode_observation(observation)
            )
        elif self._last_observation is None:
            raise UsageError("an episode's first observation cannot be None")
        else:
            encoded_observation, self._carry = (
                self._last_observation,
                self.mark_missing_observations(self._carry, np.ones(1, bool)),
            )
        return self._select_action(encoded_observation[None], mask[None], key)

    def _select_action(self, observation: NDArray, mask: NDArray, key: NDArray | None) -> Any:
        """Returns the raw action for an encoded batch of one, and advances the carry."""
        if key is None and self.weights is not self._greedy_policy_weights:
            self._build_greedy_policy()
        if key is None and self._greedy_policy:
            self.spec.observations.require_finite(observation, "in act")
            action, self._carry = self._greedy_policy.act(self._carry, observation, mask, "in act")
        else:
            action, self._carry = self.act_on_batch(
                self._carry, observation, mask, "in act", None, key
            )
        return self.spec.actions.decode_actions(action)[0]

    @apply_jax_settings
    def _build_greedy_policy(self) -> None:
        actor = self._get_compiled_actor(explore=False, search_bridge=None)
        self._greedy_policy = make_greedy_policy(
            actor, self.spec, self.weights, self._init_carry(1)
        )
        self._greedy_policy_weights = self.weights

    def _get_compiled_actor(
        self, *, explore: bool, search_bridge: SearchBridge | None
    ) -> CompiledActor:
        actor = self._compiled_actors.get(cache_key := (explore, search_bridge is not None))
        if actor is None or actor.search_bridge is not search_bridge:
            actor = CompiledActor(
                self.agent, self.spec, explore=explore, search_bridge=search_bridge
            )
            self._compiled_actors[cache_key] = actor
        return actor

    def _act_for_agents(
        self, observations: object, masks: object, key: NDArray | None
    ) -> dict[Hashable, object]:
        joint_observation, mask, indices = encode_for_agents(
            self.spec, self._masked, observations, masks
        )
        agent_actions = self._select_action(joint_observation[None], mask[None], key)
        return {agent: agent_actions[index] for agent, index in indices.items()}

    def mark_missing_observations(self, carry: PyTree, is_missing: NumpyOrJaxArray) -> PyTree:
        """Marks the observations in `is_missing` in `carry`, if the agent supports that."""
        if isinstance(agent := unwrap_agent(self.agent), SupportsMissingObservations):
            return agent.mark_missing_observations(carry, is_missing)
        return carry

    def with_simulations(self, simulations: int) -> Policy:
        """Returns the same policy with a search budget of `simulations` per step."""
        options: Any = self.agent.options
        if "simulations" not in options.to_dict():
            raise UnusedOptionError("simulations", "on a policy that does not search")
        if simulations not in self._policies_by_simulations:
            agent = dataclasses.replace(options, simulations=simulations).build(self.spec)
            self._policies_by_simulations[simulations] = Policy(
                agent, self.spec, self.weights, self.steps, self._masked
            )
        return self._policies_by_simulations[simulations]

    @apply_jax_settings
    def plan(self, game: object, state: object = None) -> Any:
        """Returns AlphaZero's move after a search from `state`, in a `plywise.Game` or pgx game.

        A turn-based (AEC) PettingZoo environment takes no `state`, and is not modified.
        """
        if self.agent.options.requirements.simulator_access != "in_act":
            raise UsageError("plan requires an alphazero policy; use act")
        if self._game_context is None or self._game_context.game is not game:
            game_context = GameContext(game)
            check_spec_compatibility(self.spec, game_context.spec, "the policy")
            self._game_context = game_context
        states, time_step = self._game_context.get_root_state(state)
        if time_step.terminated[0] or time_step.truncated[0]:
            raise UsageError("cannot plan a move, because the game is over")
        search_inputs = (
            self._game_context.search_bridge,
            states,
            time_step.player.astype(np.int32),
            np.ones(1, bool),
        )
        action, _ = self.act_on_batch(
            None, time_step.observation, time_step.action_mask, "in plan", search_inputs
        )
        return self.spec.actions.decode_actions(action)[0]

    @cached_property
    def model(self) -> "Model":
        """The environment model of a model-based agent, as saved with this policy."""
        from plywise.agents.model_based.options import ModelBasedOptions
        from plywise.estimators.dynamics_model import Model

        if not isinstance(options := self.agent.options, ModelBasedOptions):
            raise UsageError("only the policies of pets, mbpo, me-ppo and me-trpo have a model")
        model = Model(self.spec, **options.model_options.to_dict())
        model.state = self.weights.model
        return model

    @apply_jax_settings
    def activations(self, observation: object) -> dict[str, NDArray]:
        """Returns the output of each layer of a width-based planner's network, by layer name."""
        activations = self._compiled_activations(
            self.weights, self.spec.observations.encode_observation(observation)[None]
        )
        return {name: np.asarray(x)[0] for name, x in activations.items()}

    @cached_property
    def _compiled_activations(self) -> jax.stages.Wrapped:
        if not isinstance(agent := unwrap_agent(self.agent), SupportsActivations):
            raise UsageError("activations requires a pi-iw or pi-hiw policy")
        return jax.jit(agent.get_activations)

    @apply_jax_settings
    def act_on_batch(
        self,
        carry: PyTree,
        observation: NDArray,
        mask: NDArray,
        error_context: str,
        search_inputs: tuple[SearchBridge, PyTree, NDArray, NumpyOrJaxArray] | None = None,
        key: KeyData | None = None,
    ) -> tuple[NDArray, PyTree]:
        """Returns the encoded actions and the next carry for a batch of encoded observations.

        A `carry` of None starts new episodes. `search_inputs` is a `SearchBridge`, followed by the
        remaining arguments of `CompiledActor.act_with_search`. With a `key` the actions are
        sampled, and otherwise greedy.
        """
        self.spec.observations.require_finite(observation, error_context)
        carry = self._init_carry(len(mask)) if carry is None else carry
        arguments = self.weights, carry, None, observation, mask, DUMMY_KEY if key is None else key
        search_bridge = search_inputs and search_inputs[0]
        actor = self._get_compiled_actor(explore=key is not None, search_bridge=search_bridge)
        if search_inputs is None:
            packed_output, carry, layout = actor.act(*arguments)
        else:
            packed_output, carry, layout = actor.act_with_search(arguments, *search_inputs[1:])
        return unpack_action(np.asarray(packed_output), layout, error_context), carry


def encode_mask(
    spec: Spec, masked_actions: Sequence[int], observation: object, action_mask: object
) -> NDArray:
    """Encodes `action_mask` or, if that is None, the mask in `observation`.

    `masked_actions` are the action values that were ever masked in training.
    """
    action_mask = get_observation_mask(observation) if action_mask is None else action_mask
    if action_mask is None and (masked_actions or spec.players > 1):
        raise UsageError(MISSING_MASK_MESSAGE)
    return spec.actions.encode_mask(action_mask)


def encode_for_agents(
    spec: Spec, masked_actions: Sequence[int], observations: object, masks: object
) -> tuple[NDArray, NDArray, dict[Hashable, int]]:
    """Returns the joint observation, the joint mask, and the index of each acting agent."""
    codec = spec.multi_agent_codec
    if not (isinstance(observations, Mapping) and isinstance(masks, Mapping)):
        raise UsageError(f"this policy takes dicts keyed by agent, for any of {codec.names}")
    indices = {agent: codec.get_index(agent) for agent in observations}
    masks_by_index = {codec.get_index(agent): mask for agent, mask in masks.items()}
    for agent, index in indices.items():
        if masks_by_index.get(index) is None:
            masks_by_index[index] = get_observation_mask(observations[agent])
        if (
            masks_by_index[index] is None
            and np.isin(codec.mask_columns[index], masked_actions).any()
        ):
            raise UsageError(f"{agent}: {MISSING_MASK_MESSAGE}")
    # The final mask of an agent whose episode has ended may have no legal action.
    indices = {
        agent: agent_index
        for agent, agent_index in indices.items()
        if _has_legal_action(masks_by_index[agent_index])
    }
    status = [
        ACTING if agent_index in indices.values() else ABSENT
        for agent_index in range(len(codec.names))
    ]
    joint_observation = codec.encode_observations(
        {agent_index: observations[agent] for agent, agent_index in indices.items()}, status
    )
    mask = codec.encode_masks(masks_by_index, status)
    return joint_observation, mask, indices


def _has_legal_action(mask: PyTree) -> bool:
    return mask is None or any(np.any(part) for part in jax.tree.leaves(mask))


def describe_policy(algorithm: Algorithm, spec: Spec) -> JsonObject:
    """Returns the metadata from which `load` rebuilds the agent."""
    name = registry.get_algorithm_name(algorithm)
    return (
        {"algorithm": name} | make_options_metadata(algorithm.to_dict()) | {"spec": spec.to_json()}
    )


@apply_jax_settings
def load(run: RunPath, which: PolicySelector = "best", **functions: object) -> Policy:
    """Loads the best evaluated or the latest policy of a run directory, without an environment.

    If the run was never evaluated, "best" is its latest policy. `functions` are the custom code
    that it was trained with, such as `network` or `algorithm`.
    """
    run_directory = RunDirectory.open_existing(run)
    is_latest = validate_option("which", which, PolicySelector) == "latest"
    read_verified_config(run_directory)
    arrays, metadata = read_policy(run_directory, latest=is_latest)
    system_info.enable_compilation_cache()
    spec = Spec.from_json(metadata["spec"])
    options_class = registry.resolve_stored_class(
        metadata["algorithm"], functions.pop("algorithm", None)
    )
    options = options_class.get_previous_defaults() | restore_options(metadata, functions)
    agent = options_class(**options).build(spec)
    check_network_fingerprint(
        metadata.get("network"), compute_network_fingerprint(agent.options, spec), run_directory
    )
    shapes = jax.eval_shape(lambda: agent.init_policy(wrap_key(DUMMY_KEY)))
    arrays = migrate_arrays(arrays, metadata, options, spec, {schema.POLICY: shapes})
    weights = jax.device_put(pytree.unflatten_from_arrays(schema.POLICY, arrays, shapes))
    return Policy(agent, spec, weights, metadata["steps"], metadata["masked"])
