"""`WorkerVectorEnv`, its shared memory, and the rule that chooses the number of processes."""

import errno
import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from plywise import RunError, UsageError
from plywise.envs.factory import EnvFactory
from plywise.envs.random_actions import sample_random_actions
from plywise.envs.workers import pool, shared_memory
from plywise.envs.workers.shared_memory import allocate_region, open_anonymous_file
from plywise.envs.workers.vector_env import split_rows
from plywise.envs.workers.worker_count import estimate_process_count


def define_env_class():
    """Returns a local class, which is pickled by value, so a worker does not import this module."""

    class CompositeEnv(gymnasium.Env):
        """Has an image, a mask and composite actions, and observes its previous action."""

        action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 5, (2,))])

        def __init__(self, get_width=lambda: 3, on_step=lambda: None):
            self.on_step, self.image_shape = on_step, (2, get_width())
            self.observation_space = spaces.Dict(
                image=spaces.Box(0, 255, self.image_shape, np.uint8), action=spaces.Box(-2, 5, (2,))
            )

        def observe(self):
            image = self.np_random.integers(256, size=self.image_shape, dtype=np.uint8)
            mask = np.arange(3) != self.np_random.integers(3)
            info = {"action_mask": mask, "sample": self.np_random.random()}
            return {"image": image, "action": self.previous_action}, info

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.previous_action = np.zeros(2, np.float32)
            return self.observe()

        def step(self, action):
            self.on_step()
            (observation, info), self.previous_action = self.observe(), action[1]
            terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
            return observation, action[0] + np.random.random(), terminated, truncated, info

    return CompositeEnv


def run_random_steps(env_factory, num_envs):
    """Returns the time steps of steps and resets of random subsets of the instances."""
    vector_env, generator = env_factory.make_vector_env(num_envs), np.random.default_rng(0)
    time_steps = [vector_env.reset(range(num_envs))]
    for step_index in range(40):
        actions = sample_random_actions(
            env_factory.spec.actions, time_steps[-1].action_mask, generator
        )
        active_mask = generator.random(num_envs) < 0.5 if step_index % 2 else None
        time_steps.append(time_step := vector_env.step(actions, active_mask))
        indices = generator.permutation(np.flatnonzero(time_step.terminated | time_step.truncated))
        seeds = generator.integers(2**31, size=len(indices))
        time_steps.append(vector_env.reset(seeds.tolist(), indices.tolist()))
    return time_steps, vector_env.get_raw_observation()


def step_once(env_factory, num_envs=1):
    vector_env = env_factory.make_vector_env(num_envs)
    vector_env.reset(range(num_envs))
    vector_env.step(np.zeros((num_envs, 3), np.float32))


@pytest.mark.parametrize(("workers", "has_local_instances"), [(2, False), (1, True)])
def test_results_equal_those_in_one_process(workers, has_local_instances):
    env_class = define_env_class()
    with (
        EnvFactory(env_class, {}, info_keys=["sample"]) as local_factory,
        EnvFactory(env_class, {}, info_keys=["sample"], workers=workers) as worker_factory,
    ):
        worker_factory.has_local_instances = has_local_instances
        # Vector environments of several sizes share the workers, as training and evaluation do.
        for num_envs in (5, 1, 2):
            expected = run_random_steps(local_factory, num_envs)
            np.testing.assert_equal(run_random_steps(worker_factory, num_envs), expected)


def test_reset_of_several_instances_takes_one_request_for_each_involved_worker(monkeypatch):
    with EnvFactory(define_env_class(), {}, workers=1) as env_factory:
        env_factory.has_local_instances = True
        vector_env, requests = env_factory.make_vector_env(6), []
        vector_env.reset(range(6))
        send_request = pool.Worker.send_request

        def record_request(worker, request, call_count):
            requests.append((request.arguments, call_count))
            send_request(worker, request, call_count)

        monkeypatch.setattr(pool.Worker, "send_request", record_request)
        vector_env.reset([10, 11], [0, 2])
        vector_env.reset([15, 11, 13], [5, 1, 3])
    assert requests == [(([15, 13], [2, 0]), 2)]


def test_worker_does_not_import_jax_and_restricts_it_to_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")

    def record_jax_state():
        Path("jax_state").write_text(f"{'jax' in sys.modules} {os.environ['JAX_PLATFORMS']}")

    with EnvFactory(define_env_class(), {"on_step": record_jax_state}, workers=1) as env_factory:
        step_once(env_factory)
    assert Path("jax_state").read_text() == "False cpu"


def test_worker_with_a_different_observation_space_is_rejected():
    parent_id = os.getpid()
    kwargs = {"get_width": lambda: 3 if os.getpid() == parent_id else 7}
    with (
        pytest.raises(UsageError, match=r"created a different environment.*\[2, 3\].*\[2, 7\]"),
        EnvFactory(define_env_class(), kwargs, workers=1) as env_factory,
    ):
        step_once(env_factory)


def test_failed_allocation_is_reported_and_leaves_no_process_or_descriptor(monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pool, "allocate_region", raise_no_space)
    process = psutil.Process()
    children, descriptor_count = set(process.children()), process.num_fds()
    # The action has 12 bytes, the observation 14, the mask 3, player and reward 8, and the flags 3.
    with (
        pytest.raises(RunError, match=r"allocate 40 bytes of shared memory.*No space left"),
        EnvFactory(define_env_class(), {}, workers=1) as env_factory,
    ):
        step_once(env_factory)
    assert set(process.children()) <= children and process.num_fds() <= descriptor_count


@pytest.mark.parametrize("has_memfd", [True, False])
def test_regions_of_a_file_without_a_name_are_shared_and_disjoint(has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.setattr(shared_memory, "_memfd_create", None)
    templates = {"flags": np.ones(3, bool), "empty": np.ones((3, 0)), "values": np.ones((3, 2))}
    with open_anonymous_file() as file:
        assert os.fstat(file.fileno()).st_nlink == 0
        if sys.platform == "linux":
            target = Path(f"/proc/self/fd/{file.fileno()}").readlink()
            assert target.name.startswith("memfd:") == has_memfd
        first_region = allocate_region(file, templates)
        writer = first_region.map_arrays(file.fileno())
        second_arrays = allocate_region(file, templates).map_arrays(file.fileno())
        reader = first_region.map_arrays(file.fileno())
    for name, array in writer.items():
        array[...] = templates[name]
    np.testing.assert_equal(reader, templates)
    assert not any(array.any() for array in second_arrays.values())


def test_rows_are_split_evenly():
    assert split_rows(8, 3) == [slice(0, 3), slice(3, 6), slice(6, 8)]
    assert split_rows(2, 3) == [slice(0, 1), slice(1, 2)]


@pytest.mark.parametrize(
    ("wall_microseconds", "cpu_microseconds", "num_envs", "core_count", "expected"),
    [
        (110, 110, 8, 2, 0),  # 880 / (440 + 270) < 1.25
        (115, 115, 8, 2, 2),  # 920 / (460 + 270) > 1.25
        (20, 20, 256, 2, 0),
        (5000, 5000, 8, 1, 0),
        (5000, 100, 1, 2, 0),
        (5000, 100, 8, 1, 8),
        (500, 500, 8, 6, 4),  # Six processes would also step two instances in sequence.
        (50, 50, 16, 64, 8),  # 100 + 390, against 200 + 310 for 4 and 50 + 550 for 16.
    ],
)
def test_process_count_minimises_the_predicted_batch_time(
    wall_microseconds, cpu_microseconds, num_envs, core_count, expected, monkeypatch
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    step_seconds = 1e-6 * wall_microseconds, 1e-6 * cpu_microseconds
    assert estimate_process_count(*step_seconds, num_envs) == expected
