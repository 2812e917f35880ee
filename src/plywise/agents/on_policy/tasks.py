"""Trains an actor and a critic that share no parameters as two tasks, which can run in parallel."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from plywise.agents.on_policy.networks import AbstractActorCritic, ActorCriticNetwork
from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.agent import AgentState
from plywise.core.flat_parameters import FlatParameters
from plywise.core.spec import Spec
from plywise.core.task_parallelism import TASK_COUNT, map_tasks
from plywise.networks.parameter_layout import ParameterLayout

type UpdateTerms = dict[str, Float[Array, " updates"]]


def _is_flat_parameters(node: object) -> bool:
    return isinstance(node, FlatParameters)


class ActorCriticTasks:
    """Divides the two members of an ensemble, and their optimiser states, into one task each.

    Both tasks run the same code, on a network of one member, so that it is compiled only once.
    """

    def __init__(
        self,
        joint_layout: ParameterLayout[AbstractActorCritic],
        options: OnPolicyOptions,
        spec: Spec,
    ):
        self.layout = ParameterLayout[AbstractActorCritic](
            ActorCriticNetwork(options, spec, has_actor=True, has_critic=False)
        )
        layers = joint_layout.module.get_critic_ensemble().layers
        # A block holds the actor's values, then the critic's: a stacked array, or a pair of layers.
        blocks = layers if len(layers[0]) > 1 else jax.tree.leaves(layers)
        sizes = [sum(math.prod(x.shape) for x in jax.tree.leaves(block)) for block in blocks]
        self._log_std_size = spec.actions.dimensions
        self._block_starts = np.array([0, *itertools.accumulate(sizes[:-1])])

    def _split_parameters(self, parameters: FlatParameters) -> FlatParameters:
        """Returns the parameters of the two tasks, stacked. The critic's `log_std` is zero."""
        log_std, *blocks = jnp.split(parameters.vector, self._log_std_size + self._block_starts)
        blocks = [jnp.concatenate([log_std, jnp.zeros_like(log_std)]), *blocks]
        columns = [block.reshape(TASK_COUNT, len(block) // TASK_COUNT) for block in blocks]
        return FlatParameters(jnp.concatenate(columns, axis=1), self.layout.shapes)

    def _merge_parameters(self, template: FlatParameters, task_values: FlatParameters) -> PyTree:
        starts = self._log_std_size + self._block_starts // TASK_COUNT
        log_std, *blocks = jnp.split(task_values.vector, starts, axis=1)
        return template.replace_vector(jnp.concatenate([log_std[0], *map(jnp.ravel, blocks)]))

    def train(
        self,
        run_epochs: Callable[[AgentState, Array], tuple[AgentState, UpdateTerms]],
        state: AgentState,
    ) -> tuple[AgentState, UpdateTerms]:
        """Calls `run_epochs(task_state, is_critic)` for each task, and merges the results.

        Apart from the critic's parameters and loss, the results are those of the actor's task.
        """

        def split_node(node: PyTree) -> PyTree:
            if _is_flat_parameters(node):
                return self._split_parameters(node)
            return jnp.broadcast_to(node, (TASK_COUNT, *node.shape))

        def merge_node(template: PyTree, node: PyTree) -> PyTree:
            is_flat = _is_flat_parameters(node)
            return self._merge_parameters(template, node) if is_flat else node[0]

        def replace_trainable_values(trainable_values: PyTree) -> AgentState:
            networks, optimizer, temperature = trainable_values
            return AgentState(
                state.policy._replace(networks=networks),
                state.learner._replace(optimizer=optimizer, temperature=temperature),
            )

        def get_trainable_values(state: AgentState) -> PyTree:
            return state.policy.networks, state.learner.optimizer, state.learner.temperature

        def run_task(inputs: tuple[PyTree, Array]) -> tuple[PyTree, UpdateTerms]:
            task_state, terms = run_epochs(replace_trainable_values(inputs[0]), inputs[1])
            return get_trainable_values(task_state), terms

        task_values = jax.tree.map(
            split_node, get_trainable_values(state), is_leaf=_is_flat_parameters
        )
        task_values, stacked_terms = map_tasks(run_task, (task_values, jnp.array([False, True])))
        merged_values = jax.tree.map(
            merge_node, get_trainable_values(state), task_values, is_leaf=_is_flat_parameters
        )
        terms = {name: values[0] for name, values in stacked_terms.items()} | {
            "loss/value": stacked_terms["loss/value"][1],
            "learner/gradient_norm": jnp.sqrt((stacked_terms["learner/gradient_norm"] ** 2).sum(0)),
        }
        return replace_trainable_values(merged_values), terms
