"""Trains through the Python API for a few seconds, then times each phase of the run separately.

Runs as a subprocess, so that import time is measured. Its argument and its output are JSON.
"""

import contextlib
import functools
import json
import statistics
import sys
import time

import plywise

TRAINING_SECONDS = 2.5


def time_function(function, min_seconds=0.2):
    """Returns the median seconds of at least three calls, after one warm-up call."""
    function()
    times = []
    while len(times) < 3 or sum(times) < min_seconds:
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def run_warmup_training(job):
    timestamps = []

    def should_stop(row, _):
        timestamps.extend([row["time"]] if row["updates"] else [])
        return len(timestamps) > 1 and timestamps[-1] - timestamps[0] > TRAINING_SECONDS

    options = job["options"] | {"steps": 10**9, "callbacks": should_stop}
    return plywise.train(job["algorithm"], job["env"], **options)


def measure_iterations(components, state, steps):
    """Returns the collection seconds, learning seconds and FLOPs per step, over `steps` steps."""
    import jax
    import numpy as np

    from benchmarks.harness.flop_counter import make_flop_counter
    from plywise.collectors.base import StepCounters
    from plywise.core.prng import DUMMY_KEY, wrap_key
    from plywise.training.train_step import train_step
    from plywise.training.update_schedule import IterationRange

    collector, agent = components.collector, components.policy.agent
    if components.jax_collector:
        # Collect outside the compiled loop, so that the two phases can be timed separately.
        collector.state = state.train_state.collector
        state.train_state = state.train_state._replace(collector=None)
    counters = StepCounters(state.counters.iterations, state.counters.steps, state.counters.updates)
    iteration_range = IterationRange(0, 0, 0, components.schedule)
    compiled_step = components.compile_train_step()

    def run_iterations(steps, count_flops=lambda *_: 0):
        nonlocal counters
        start_step, totals = counters.steps, np.zeros(3)
        while counters.steps < start_step + steps:
            start_time = time.perf_counter()
            trajectory = collector.collect_trajectory(state.policy, counters)
            collect_duration = time.perf_counter() - start_time
            next_steps = counters.steps + collector.steps_per_iteration
            updates = np.int32(iteration_range.count_updates(next_steps) - counters.updates)
            arguments = state.train_state, trajectory, np.uint32(counters.updates), updates
            flops, start_time = float(count_flops(*arguments)), time.perf_counter()
            state.train_state, _ = jax.block_until_ready(compiled_step(*arguments))
            totals += collect_duration, time.perf_counter() - start_time, flops
            counters = StepCounters(counters.iterations + 1, next_steps, counters.updates + updates)
        return totals / (counters.steps - start_step), trajectory

    run_iterations(1)
    # FLOP counting evicts the CPU caches, so it runs in separate iterations.
    (collection_seconds, learning_seconds, _), trajectory = run_iterations(steps)
    count_step_flops = make_flop_counter(functools.partial(train_step, components.learner))
    flops = run_iterations(steps, count_step_flops)[0][2]
    # For a planner, this is one network evaluation, which each simulator call requires.
    act_inputs = trajectory.observation[0, :1], trajectory.action_mask[0, :1], wrap_key(DUMMY_KEY)
    count_act_flops = make_flop_counter(lambda *x: agent.act(*x, explore=False))
    flops += float(count_act_flops(state.policy, agent.init_carry(1), *act_inputs))
    return {"collection": collection_seconds, "learning": learning_seconds, "flops": flops}


def time_simulator_step(env_factory):
    """Returns the median seconds spent in the environment's `step`, with random actions."""
    import numpy as np

    from plywise.core.environment import CompiledEnvironment
    from plywise.envs.random_actions import sample_random_actions

    is_compiled = isinstance(env_factory.first_env, CompiledEnvironment)
    vector_env = env_factory.make_vector_env(1)
    seeds, generator, times = range(64 if is_compiled else 1), np.random.default_rng(0), []
    time_step = vector_env.reset(seeds)
    for _ in range(300):
        actions = sample_random_actions(env_factory.spec.actions, time_step.action_mask, generator)
        for env in getattr(vector_env, "envs", ()):
            env.first_step_cost = None
        start_time = time.perf_counter()
        time_step = vector_env.step(actions, np.ones(len(seeds), bool))
        step_seconds = (time.perf_counter() - start_time) / len(seeds)
        times.append(
            step_seconds
            if is_compiled
            else (vector_env.envs[0].first_step_cost or [step_seconds])[0]
        )
        time_step = (
            vector_env.reset(seeds)
            if (time_step.terminated | time_step.truncated).any()
            else time_step
        )
    return statistics.median(times)


def measure_phases(job, run):
    from plywise.config.run_config import RunConfig
    from plywise.evaluation.api import open_evaluator
    from plywise.evaluation.results import EvaluationOptions
    from plywise.storage.run_directory import RunDirectory
    from plywise.training.builder import TrainingComponents
    from plywise.training.checkpoint import restore_checkpoint, save_checkpoint
    from plywise.training.run_state import RunState
    from plywise.training.seed_batches import Lane

    options = {name: x for name, x in job["options"].items() if name != "out"}
    config = RunConfig.from_options(job["algorithm"], job["env"], options, use_preset=True)
    with contextlib.ExitStack() as stack:
        components = TrainingComponents(config, job["env"], stack)
        state = RunState(
            config.apply_spec_presets(components.spec), components, RunDirectory(run), Lane()
        )
        restore_checkpoint(state)
        timings = {
            "checkpoint": time_function(lambda: save_checkpoint(state)),
            "num_envs": run.config["num_envs"],
        }
        timings |= measure_iterations(components, state, options["log_every"])
    timings["load"], policy = time_function(lambda: plywise.load(run)), plywise.load(run)
    evaluation_options, results = EvaluationOptions(episodes=8, max_steps=20), []
    env_kwargs = options.get("env_kwargs")
    with open_evaluator(policy, job["env"], env_kwargs, None, evaluation_options) as (evaluator, _):
        seconds = time_function(lambda: results.append(evaluator(policy, 0, "")))
        timings["evaluation"] = seconds / sum(results[0].lengths)
        mask = (
            evaluator.vector_env.reset(range(8)).action_mask[0] if policy.spec.players > 1 else None
        )
        observation = evaluator.vector_env.get_raw_observation()
        timings["act"] = time_function(lambda: policy.act(observation, mask))
    with components.env_factory.make_factory() as env_factory:
        return timings | {"simulator": time_simulator_step(env_factory)}


def main(job):
    run = run_warmup_training(job)
    result = {"history": run.history, "summary": run.summary}
    print(json.dumps(result | measure_phases(job, run)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
