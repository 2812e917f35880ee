"""Times AlphaZero's self-play with plywise's search and with mctx's. All other code is shared."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pgx

from plywise.agents.tree_search.alphazero import AlphaZeroAgent
from plywise.collectors.jax_collector import JaxCollector
from plywise.config.run_config import RunConfig
from plywise.core import devices
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.envs.adapters.pgx_env import PgxEnvironment
from plywise.search import Found

SEED, REPETITION_COUNT = 101, 5


class MctxAgent(AlphaZeroAgent):
    def run_search(self, root, step, key, temperature, record_trace):
        def compute_recurrent_output(_, key, action, state):
            output = step(state, action, key)
            logits = jnp.where(output.action_mask, output.logits, jnp.finfo(jnp.float32).min)
            return mctx.RecurrentFnOutput(
                reward=output.reward,
                discount=output.discount,
                prior_logits=logits,
                value=output.value,
            ), output.state

        output = mctx.gumbel_muzero_policy(
            (),
            key,
            mctx.RootFnOutput(prior_logits=root.logits, value=root.value, embedding=root.state),
            compute_recurrent_output,
            self.options.simulations,
            invalid_actions=~root.action_mask,
            max_num_considered_actions=self.options.candidates,
            gumbel_scale=temperature[:, None],
        )
        summary = output.search_tree.summary()
        visits = summary.visit_counts.astype(jnp.int32)
        policy = output.action_weights
        return Found(output.action, visits, policy, summary.value, summary.qvalues), None


def lower_rollout(agent, env, policy, num_envs, move_count, compiler_options):
    """Returns the lowered rollout of `move_count` moves per game, and its initial state."""
    schedule = agent.schedule(num_envs)._replace(rollout_steps=move_count)
    collector = JaxCollector(env, agent, schedule, num_envs, policy)
    state = collector.init_state(SEED)
    rollout = jax.jit(collector.collect_validated_trajectory, compiler_options=compiler_options)
    return rollout.lower((), policy, state, np.uint32(0)), state


def compare_self_play(game, options, num_envs, move_count):
    """Returns the median moves per second of each implementation, with an untrained network.

    `plywise` has the numerics of training. `peer` and `relaxed` have JAX's defaults, which on a GPU
    are TF32 and nondeterministic kernels.
    """
    env = PgxEnvironment(pgx.make(game))
    algorithm = RunConfig.from_options(
        "alphazero", f"pgx/{game}", options, use_preset=True, spec=env.spec
    ).algorithm
    agent = algorithm.build(env.spec)
    policy = jax.jit(lambda key: agent.init_policy(wrap_key(key)))(DUMMY_KEY)
    # During the warm-up, random actions would replace those of the search.
    policy = policy._replace(steps=jnp.int32(algorithm.warmup_steps))
    training_context = devices.use_devices([devices.get_device()])
    implementations = {
        "peer": (MctxAgent(algorithm, env.spec), contextlib.nullcontext(), {}),
        "plywise": (agent, training_context, devices.get_compiler_options(env.spec)),
        "relaxed": (agent, contextlib.nullcontext(), {}),
    }
    programs, states = {}, {}
    with ThreadPoolExecutor() as pool:
        for name, (agent, context, compiler_options) in implementations.items():
            with context:
                lowered, states[name] = lower_rollout(
                    agent, env, policy, num_envs, move_count, compiler_options
                )
            programs[name] = pool.submit(lowered.compile)
    rates = {name: [] for name in programs}
    for iteration in np.arange(1 + REPETITION_COUNT, dtype=np.uint32):
        for name, program in programs.items():
            start_time = time.perf_counter()
            states[name], _, error_flags = jax.block_until_ready(
                program.result()((), policy, states[name], iteration)
            )
            rates[name].append(num_envs * move_count / (time.perf_counter() - start_time))
            if np.any(error_flags):
                raise RuntimeError(f"the {name} rollout is invalid: error_flags={error_flags}")
    return {name: statistics.median(values[1:]) for name, values in rates.items()}
