"""An agent's `act`, JIT-compiled to be called from Python one step at a time."""

from functools import partial
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PyTree
from numpy.typing import NDArray

from plywise.core.agent import Agent, SimulatorContext
from plywise.core.devices import get_compiler_options
from plywise.core.finite_checks import is_all_finite, require_finite
from plywise.core.prng import wrap_key
from plywise.core.pytree import PackedLayout, select_tree
from plywise.core.spec import Spec
from plywise.core.types import NumpyOrJaxArray
from plywise.envs.simulators.search_bridge import SearchBridge


class PackedActorFields(NamedTuple):
    action: Array
    extras: PyTree


class ActorOutput(NamedTuple):
    packed: Array
    """The `PackedActorFields` as one array, [num_envs, width]."""
    carry: PyTree
    layout: PackedLayout


def flatten_actor_output[Values: NumpyOrJaxArray](
    action: Values, extras: PyTree
) -> dict[str, Values]:
    """Returns `action` and the leaves of `extras`, keyed by their names in error messages."""
    leaves = jax.tree.leaves_with_path(extras)
    format_path = jax.tree_util.keystr
    return {"action": action} | {
        f"action {format_path(path, simple=True)}": leaf for path, leaf in leaves
    }


def unpack_action(packed_output: NDArray, layout: PackedLayout, error_context: str) -> NDArray:
    """Returns the actions in `packed_output`, and raises if any value in it is not finite."""
    if not is_all_finite(packed_output):
        for name, values in flatten_actor_output(*layout.unpack_tree(packed_output)).items():
            require_finite(name, values, error_context)
    return layout.unpack_first_leaf(packed_output)


class CompiledActor:
    def __init__(
        self, agent: Agent, spec: Spec, *, explore: bool, search_bridge: SearchBridge | None = None
    ):
        self.search_bridge = search_bridge

        def act_and_pack_output(
            policy: PyTree,
            carry: PyTree,
            is_first: Array | None,
            observation: Array,
            action_mask: Array,
            key: NDArray,
            search_inputs: tuple[PyTree, Array, Array] | None = None,
        ) -> ActorOutput:
            if is_first is not None:
                carry = select_tree(is_first, agent.init_carry(len(observation)), carry)
            search_kwargs = (
                {"simulator_context": SimulatorContext(*search_inputs, search_bridge.step)}
                if search_bridge and search_inputs
                else {}
            )
            action, carry, extras = agent.act(
                policy,
                carry,
                observation,
                action_mask,
                wrap_key(key),
                explore=explore,
                **search_kwargs,
            )
            layout = PackedLayout(PackedActorFields(action, extras), batch_ndim=1)
            return ActorOutput(layout.pack_tree((action, extras)), carry, layout)

        self.act = jax.jit(act_and_pack_output, compiler_options=get_compiler_options(spec))

    def act_with_search(
        self,
        arguments: tuple[PyTree, ...],
        states: Any,
        player: NumpyOrJaxArray,
        active_mask: NumpyOrJaxArray,
    ) -> ActorOutput:
        """Calls `act(*arguments)` with a search that starts from the simulator's `states`."""
        assert self.search_bridge
        return self.search_bridge.run_search(
            partial(self.act, *arguments), states, player, active_mask
        )
