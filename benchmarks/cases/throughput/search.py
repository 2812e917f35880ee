"""Simulations per second against mctx, on the same model, interleaved in one process."""

import statistics
import time
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.subprocess_runner import format_table
from plywise.search import Root, Step, gumbel, puct

SHAPES = [(1, 2, 50), (64, 2, 50), (64, 18, 50), (256, 9, 32), (64, 7, 200), (16, 82, 200)]
HELD_OUT_SHAPES = [(4, 4, 100), (128, 40, 24)]
"""No constant of the search was tuned on these."""
WIDTH = 64


def make_model(action_count):
    generator = np.random.default_rng(101)
    shapes = [(WIDTH + action_count, WIDTH), (WIDTH, WIDTH), (WIDTH, action_count + 2)]
    return [jnp.float32(generator.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]


def step_model(model, state, action):
    hidden_features = jax.nn.relu(state @ model[0][:WIDTH] + model[0][WIDTH + action])
    state = jnp.tanh(hidden_features @ model[1])
    output = state @ model[2]
    return Step(output[:, 2:], output[:, 0], output[:, 1], jnp.full(len(action), 0.997), state)


def make_implementations(algorithm, simulations):
    import mctx

    def run_plywise(model, state, key):
        output = state @ model[2]
        search_output = {"pUCT": puct, "Gumbel": gumbel}[algorithm](
            Root(output[:, 2:], output[:, 0], state),
            lambda state, action, _: step_model(model, state, action),
            key=key,
            simulations=simulations,
        )
        return search_output.action, search_output.policy

    def compute_recurrent_output(model, _, action, state):
        step = step_model(model, state, action)
        return mctx.RecurrentFnOutput(
            reward=step.reward, discount=step.discount, prior_logits=step.logits, value=step.value
        ), step.state

    def run_mctx(model, state, key):
        output = state @ model[2]
        root = mctx.RootFnOutput(prior_logits=output[:, 2:], value=output[:, 0], embedding=state)
        search = {"pUCT": mctx.muzero_policy, "Gumbel": mctx.gumbel_muzero_policy}[algorithm]
        search_output = search(model, key, root, compute_recurrent_output, simulations)
        return search_output.action, search_output.action_weights

    def run_network(model, state, _):
        def run_step(_, carry):
            step = step_model(model, *carry)
            return step.state, step.logits.argmax(-1)

        return jax.lax.fori_loop(0, simulations, run_step, (state, jnp.zeros(len(state), int)))

    return {"plywise": run_plywise, "mctx": run_mctx, "network": run_network}


def compare_search(algorithm, batch_size, action_count, simulations, repetition_count):
    inputs = (
        make_model(action_count),
        jnp.tanh(jax.random.normal(jax.random.key(101), (batch_size, WIDTH))),
    )
    keys = list(jax.random.split(jax.random.key(102), repetition_count))
    programs, result = {}, {"search": algorithm, "shape": [batch_size, action_count, simulations]}
    for name, function in make_implementations(algorithm, simulations).items():
        start_time = time.perf_counter()
        programs[name] = jax.jit(function).lower(*inputs, keys[0]).compile()
        result[f"{name}_compile_seconds"] = time.perf_counter() - start_time
    rates = {name: [] for name in programs}
    for key in keys:
        for name, program in programs.items():
            call_count, start_time = 0, time.perf_counter()
            while (seconds := time.perf_counter() - start_time) < 0.1:
                jax.block_until_ready(program(*inputs, key))
                call_count += 1
            rates[name].append(call_count * batch_size * simulations / seconds)
    return result | {name: statistics.median(rate) for name, rate in rates.items()}


def measure_case(quick):
    comparisons = [
        compare_search(algorithm, *shape, 3 if quick else 5)
        for algorithm in ("pUCT", "Gumbel")
        for shape in SHAPES + HELD_OUT_SHAPES
    ]
    return {"peer": f"mctx {metadata.version('mctx')}", "comparisons": comparisons}


def format_result(result):
    rows = []
    for algorithm in ("pUCT", "Gumbel"):
        comparisons = [
            comparison for comparison in result["comparisons"] if comparison["search"] == algorithm
        ]
        ratios = [comparison["plywise"] / comparison["mctx"] for comparison in comparisons]
        for comparison, ratio in zip(comparisons, ratios, strict=True):
            plywise_rate, mctx_rate, network_rate = (
                f"{comparison[name] / 1e3:,.0f}k" for name in ("plywise", "mctx", "network")
            )
            compile_seconds = [
                f"{comparison[f'{name}_compile_seconds']:.1f}" for name in ("plywise", "mctx")
            ]
            shape = ", ".join(map(str, comparison["shape"]))
            rows.append(
                [
                    algorithm,
                    shape,
                    plywise_rate,
                    mctx_rate,
                    f"{ratio:.1f}x",
                    network_rate,
                    ", ".join(compile_seconds),
                ]
            )
        mean = f"**{statistics.geometric_mean(ratios):.1f}x**"
        rows.append([f"**{algorithm}**", "geometric mean", "", "", mean, "", ""])
    header = ["Search", "Batch, actions, simulations", "plywise", result["peer"], "Ratio"]
    return format_table([*header, "Network only", "Compilation (plywise, mctx), s"], rows)
