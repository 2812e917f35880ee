"""Format 1 arrays get the names of format 2, and keep their values. Nothing here trains."""

import math

import jax
import numpy as np
import pytest
from stored_cases import CUSTOM_CASES, FIXTURE_DIRECTORY, read_expected
from structure_cases import STRUCTURE_CASES, ProbeState, make_templates

from plywise import extend
from plywise.agents.registry import resolve_algorithm_class
from plywise.core.flat_parameters import FlatParameters
from plywise.core.pytree import flatten_with_paths, select_by_prefix, unflatten_from_arrays
from plywise.storage import atomic_files
from plywise.storage.migrations import migrate_arrays
from plywise.storage.run_directory import RunDirectory


def make_stored_arrays(shapes):
    """Each optimiser state counts up in pytree order. Names are sorted, as in a file."""
    arrays, offsets = {}, {}
    for name, shape in shapes.items():
        root = name.partition("/probe/")[0]
        start = offsets.get(root, 0)
        offsets[root] = start + math.prod(shape)
        arrays[name] = np.arange(start, offsets[root], dtype=np.float32).reshape(shape)
    return dict(sorted(arrays.items()))


@pytest.mark.parametrize("name", STRUCTURE_CASES)
def test_every_array_migrates_and_optimiser_state_stays_with_its_parameter(name):
    record = read_expected("structures")[name]
    options, spec, templates = make_templates(STRUCTURE_CASES[name], record["options"])
    stored = make_stored_arrays(record["shapes"])
    arrays = migrate_arrays(stored, {"format": 1}, options.to_dict(), spec, templates)
    trees = {prefix: unflatten_from_arrays(prefix, arrays, x) for prefix, x in templates.items()}

    # The parameter vectors count up too, so each probe must equal the arrays of its parameters.
    nodes = flatten_with_paths("", trees).values()
    networks = [x.split_arrays() for x in nodes if isinstance(x, FlatParameters)]
    leaves = jax.tree.leaves(trees, lambda x: isinstance(x, ProbeState))
    probes = [x.probe for x in leaves if isinstance(x, ProbeState)]
    assert probes
    for probe in probes:
        assert any(
            network.keys() == probe.keys()
            and all(np.array_equal(network[x], probe[x]) for x in probe)
            for network in networks
        )


def migrate_stored_agent(name):
    """Returns the arrays of the agent in a stored checkpoint, before and after the migration."""
    case, directory = CUSTOM_CASES[name], RunDirectory(FIXTURE_DIRECTORY / name)
    options_class, spec = resolve_algorithm_class(case.algorithm), directory.read_spec()
    options = {key: x for key, x in case.options.items() if key in options_class.get_names()}
    agent = options_class(**options_class.get_previous_defaults() | options).build(spec)

    def init_state():
        policy = agent.init_policy(key := jax.random.key(0))
        return extend.AgentState(policy, agent.init_learner(policy, key))

    stored, metadata = atomic_files.read_arrays(directory.list_checkpoints()[0])
    arrays = migrate_arrays(stored, metadata, options, spec, {"agent": jax.eval_shape(init_state)})
    return select_by_prefix("agent/", stored), select_by_prefix("agent/", arrays)


@pytest.mark.parametrize("moment", ["mu", "nu"])
def test_moments_of_a_custom_optimiser_equal_the_stored_ones(moment):
    stored, migrated = migrate_stored_agent("custom-optimizer")
    for path, network in ("learner/optimizer", "critic"), ("learner/actor/optimizer", "actor"):
        expected = select_by_prefix(f"{path}/1/0/{moment}/1/", stored)
        actual = select_by_prefix(f"{path}/1/0/{moment}/{network}/layers/", migrated)
        assert len(actual) == 4 and all(x.any() for x in actual.values())
        for name, array in expected.items():
            # The actor was an ensemble of one member.
            actual_name = name.replace("/0/", "/") if network == "actor" else name
            np.testing.assert_array_equal(actual[actual_name], array, strict=True)


def test_moments_of_a_custom_network_are_split_by_its_own_names():
    stored, migrated = migrate_stored_agent("custom-network")
    actual = select_by_prefix("learner/optimizer/1/0/mu/encoder/custom/weights/0/0/", migrated)
    expected = stored["learner/optimizer/1/0/mu/trunk/0"]
    assert expected.all()
    np.testing.assert_equal(actual, {"seen": expected[:4], "towers": expected[4:].reshape(3, 4)})


def test_arrays_of_a_custom_algorithm_are_unchanged():
    stored, migrated = migrate_stored_agent("custom-algorithm")
    assert {"policy/numbers/seen", "policy/towers/weight"} <= stored.keys()
    np.testing.assert_equal(migrated, stored)
