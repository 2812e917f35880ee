"""Copies the actor of an offline run into PPO or SAC, and freezes it in the critic warm-up."""

import abc
import math
import re
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree
from numpy.typing import NDArray

from plywise.agents.components.joint_actions import JointActions
from plywise.agents.components.temperature import TemperatureState
from plywise.core.agent import AgentState
from plywise.core.flat_parameters import FlatParameters
from plywise.core.pytree import Arrays
from plywise.core.spec import Spec
from plywise.maths.distributions import LOG_STD_BOUNDS
from plywise.maths.running_statistics import MAX_MAGNITUDE, Normaliser
from plywise.networks.observation_encoder import EncoderStatistics, encode_action_features

ARCHITECTURE_OPTIONS = (
    "hidden_sizes",
    "activation",
    "normalise_observations",
    "image_layout",
    "network",
    "recurrent",
    "memory_size",
)
"""The options that determine which function the weights of an actor compute."""
EXPLORATION_STD = 0.15
"""The initial standard deviation of continuous actions, before tanh."""
MIN_SAMPLE_COUNT = 1e6
"""The least weight of the dataset in the observation statistics, whose drift changes actions."""


class ActorTransfer(abc.ABC):
    """Maps the arrays of an `OfflineActorNetwork` to the actor of one online algorithm."""

    @abc.abstractmethod
    def get_default_options(self, spec: Spec) -> dict[str, object]:
        """Returns the defaults that suit a trained actor, besides `get_required_options`."""

    def get_required_options(self, spec: Spec) -> dict[str, object]:
        """Returns the options that reproduce the actions, besides `ARCHITECTURE_OPTIONS`."""
        return {}

    @abc.abstractmethod
    def _get_parameters(self, policy: PyTree) -> FlatParameters:
        """Returns the flat parameters of `policy` that contain the actor."""

    @abc.abstractmethod
    def _replace_parameters(self, policy: PyTree, parameters: FlatParameters) -> PyTree: ...

    def _get_actor_views(self, parameters: FlatParameters) -> Arrays:
        """Returns the actor's parts of the NumPy `parameters`, by their offline names."""
        return parameters.split_arrays()  # type: ignore[return-value]

    @abc.abstractmethod
    def _convert_arrays(self, arrays: Arrays, spec: Spec) -> Arrays:
        """Returns the values of the actor's views. An omitted one keeps its initial value."""

    def load_actor(
        self,
        policy: PyTree,
        arrays: Mapping[str, NDArray],
        statistics: EncoderStatistics,
        spec: Spec,
    ) -> PyTree:
        """Returns `policy` with the greedy actions of the offline actor `arrays`."""
        parameters = jax.tree.map(np.array, self._get_parameters(policy))
        views = self._get_actor_views(parameters)
        network_arrays = {name: x for name, x in arrays.items() if name != "log_std"}
        for name, values in self._convert_arrays(network_arrays, spec).items():
            views[name][...] = values
        statistics = jax.tree.map(
            lambda x: _stabilise_normaliser(x) if isinstance(x, Normaliser) else x,
            statistics,
            is_leaf=lambda x: isinstance(x, Normaliser),
        )
        return self._replace_parameters(policy, parameters)._replace(statistics=statistics)

    def freeze_actor(
        self, is_frozen: Bool[Array, ""], state: AgentState, previous_state: AgentState
    ) -> AgentState:
        """Returns `state` with the actor and temperature of `previous_state`, if `is_frozen`."""
        parameters, previous_parameters = (
            self._get_parameters(x.policy) for x in (state, previous_state)
        )
        is_actor = np.zeros(parameters.vector.shape, bool)
        for view in self._get_actor_views(FlatParameters(is_actor, parameters.shapes)).values():  # type: ignore[arg-type]
            view[...] = True
        vector = jnp.where(is_frozen & is_actor, previous_parameters.vector, parameters.vector)

        def is_temperature(node: object) -> bool:
            return isinstance(node, TemperatureState)

        def restore_temperature(previous_node: PyTree, node: PyTree) -> PyTree:
            if not is_temperature(node):
                return node
            return jax.tree.map(partial(jnp.where, is_frozen), previous_node, node)

        return AgentState(
            self._replace_parameters(state.policy, parameters.replace_vector(vector)),
            jax.tree.map(
                restore_temperature, previous_state.learner, state.learner, is_leaf=is_temperature
            ),
        )


def _stabilise_normaliser(normaliser: Normaliser) -> Normaliser:
    """Returns `normaliser` with a history that new samples neither discard nor soon outweigh."""
    return normaliser._replace(
        sample_count=np.maximum(normaliser.sample_count, np.float32(MIN_SAMPLE_COUNT)),  # type: ignore[arg-type]
        varying_count=np.full_like(normaliser.varying_count, MAX_MAGNITUDE),  # type: ignore[arg-type]
    )


class PPOTransfer(ActorTransfer):
    def get_default_options(self, spec: Spec) -> dict[str, object]:
        return {
            "critic_warmup_steps": 20_000,
            "initial_deviation": EXPLORATION_STD,
            "learning_rate": 1e-4,
        }

    def get_required_options(self, spec: Spec) -> dict[str, object]:
        is_squashed = spec.actions.dimensions and spec.actions.is_bounded.all()
        return {"distribution": "squashed" if is_squashed else "gaussian"}

    def _get_parameters(self, policy: PyTree) -> FlatParameters:
        return policy.networks[0]

    def _replace_parameters(self, policy: PyTree, parameters: FlatParameters) -> PyTree:
        return policy._replace(networks=(parameters, *policy.networks[1:]))

    def _get_actor_views(self, parameters: FlatParameters) -> Arrays:
        """The actor is the first member of the first group of the ensemble `heads`."""
        views = {}
        for name, array in super()._get_actor_views(parameters).items():
            if not (match := re.fullmatch(r"heads/layers/(\d+)/(\d+)/(\w+)", name)):
                views[name] = array
            elif match[2] == "0":
                views[f"actor/layers/{match[1]}/{match[3]}"] = array[0] if array.ndim > 2 else array
        return views

    def _convert_arrays(self, arrays: Arrays, spec: Spec) -> Arrays:
        return arrays


class SACTransfer(ActorTransfer):
    def get_default_options(self, spec: Spec) -> dict[str, object]:
        return {"critic_warmup_steps": 5000, "initial_temperature": 0.01}

    def _get_parameters(self, policy: PyTree) -> FlatParameters:
        return policy.actor

    def _replace_parameters(self, policy: PyTree, parameters: FlatParameters) -> PyTree:
        return policy._replace(actor=parameters)

    def _convert_arrays(self, arrays: Arrays, spec: Spec) -> Arrays:
        """Adds outputs for the standard deviations, or sums the logits of each joint action."""
        layer_count = sum(bool(re.fullmatch(r"actor/layers/\d+/bias", name)) for name in arrays)
        names = [f"actor/layers/{layer_count - 1}/{x}" for x in ("weight", "bias")]
        weight, bias = (arrays[name] for name in names)
        if (codec := spec.actions).dimensions:
            low, high = LOG_STD_BOUNDS
            log_std = math.log(EXPLORATION_STD)
            raw_log_std = math.log((log_std - low) / (high - log_std) * high / -low)
            outputs = [
                np.concatenate([x, np.full_like(x, value)])
                for x, value in ((weight, 0), (bias, raw_log_std))
            ]
        else:
            joint_actions = JointActions(codec, "SAC")
            actions = joint_actions.decode_indices(jnp.arange(joint_actions.count))
            outputs = [
                np.asarray(encode_action_features(codec, actions)) @ x for x in (weight, bias)
            ]
        return arrays | dict(zip(names, outputs, strict=True))


ACTOR_TRANSFERS: dict[str, ActorTransfer] = {"ppo": PPOTransfer(), "sac": SACTransfer()}
"""By the name of the algorithm that starts from the offline actor."""
