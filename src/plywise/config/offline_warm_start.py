"""Starts PPO or SAC from the policy of an offline run, such as a cloned one."""

from collections.abc import Callable

from plywise.agents import registry
from plywise.agents.offline.actor_transfer import ACTOR_TRANSFERS, ARCHITECTURE_OPTIONS
from plywise.config.resume_validation import read_verified_config
from plywise.config.run_config import RunConfig, serialise_options
from plywise.core import pytree
from plywise.core.agent import AgentState, Algorithm
from plywise.core.errors import OptionError
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.types import OptionValues
from plywise.storage import schema
from plywise.storage.fingerprints import check_network_fingerprint, compute_network_fingerprint
from plywise.storage.policy_file import read_policy
from plywise.storage.run_directory import RunDirectory


def is_actor_transfer(stored_config: OptionValues, algorithm: str) -> bool:
    """Returns whether `algorithm` starts from only the actor of the run with `stored_config`."""
    return "updates" in stored_config and algorithm in ACTOR_TRANSFERS


def list_inherited_architecture_options(config: RunConfig) -> tuple[str, ...]:
    """Returns the options that must keep their values, because `start_from` is an offline run."""
    if (source_run := config.run_options.start_from) is None:
        return ()
    is_offline = "updates" in read_verified_config(RunDirectory.open_existing(source_run))
    return ARCHITECTURE_OPTIONS if is_offline else ()


def _get_required_options(run_directory: RunDirectory, algorithm: str) -> dict[str, object]:
    config = read_verified_config(run_directory)
    options = {name: config[name] for name in ARCHITECTURE_OPTIONS if name in config}
    return options | ACTOR_TRANSFERS[algorithm].get_required_options(run_directory.read_spec())


def read_transfer_options(
    run_directory: RunDirectory, algorithm: str, preset: OptionValues
) -> dict[str, object]:
    """Returns `preset`, overridden by the options with which `algorithm` continues the actor."""
    defaults = ACTOR_TRANSFERS[algorithm].get_default_options(run_directory.read_spec())
    option_names = registry.resolve_algorithm_class(algorithm).get_names()
    preset = {name: x for name, x in preset.items() if name in option_names}
    return preset | defaults | _get_required_options(run_directory, algorithm)


def load_offline_actor(
    run_directory: RunDirectory, algorithm: Algorithm, spec: Spec, template: AgentState
) -> Callable[[AgentState], AgentState]:
    """Returns a function that gives a new state the best policy of the offline run.

    Raises `UsageError` if `algorithm` would compute different actions from its weights.
    """
    check_spec_compatibility(run_directory.read_spec(), spec, f"the start_from run {run_directory}")
    name = registry.get_algorithm_name(algorithm)
    actual_options = serialise_options(algorithm.to_dict())
    expected_options = _get_required_options(run_directory, name)
    for option_name in (*ARCHITECTURE_OPTIONS, *expected_options):
        expected, actual = expected_options.get(option_name), actual_options.get(option_name)
        # A custom network may have been renamed, so its fingerprint identifies it.
        if bool(expected) != bool(actual) if option_name == "network" else expected != actual:
            raise OptionError(
                option_name,
                f"the policy of {run_directory} requires {option_name}={expected}, got {actual}; "
                "omit it to inherit that value. An algorithm instance, such as plywise.PPO(), "
                "sets all of its options explicitly",
            )
    arrays, metadata = read_policy(run_directory, latest=False)
    check_network_fingerprint(
        metadata.get("network"), compute_network_fingerprint(algorithm, spec), run_directory
    )
    statistics = pytree.unflatten_from_arrays(
        f"{schema.POLICY}/statistics", arrays, template.policy.statistics
    )
    actor_arrays = pytree.select_by_prefix(f"{schema.POLICY}/actor/", arrays)

    def load_actor(state: AgentState) -> AgentState:
        policy = ACTOR_TRANSFERS[name].load_actor(state.policy, actor_arrays, statistics, spec)
        return state._replace(policy=policy)

    return load_actor
