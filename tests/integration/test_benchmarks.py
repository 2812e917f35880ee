"""The parts of the benchmark harness that the results depend on."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from benchmarks import __main__ as benchmark_main
from benchmarks.cases.learning import defaults_suite
from benchmarks.harness.flop_counter import make_flop_counter


def test_flop_counter_counts_only_executed_operations():
    def run_matmuls(x, iteration_count):
        initial_product = jax.jit(jnp.matmul)(x, x) + jax.jit(jnp.matmul)(x, x)
        _ = initial_product @ x
        while_output = jax.lax.fori_loop(0, iteration_count, lambda _, y: y @ x, initial_product)
        scan_output = jax.lax.fori_loop(0, 5, lambda _, y: y @ x, while_output)
        return jax.lax.cond(iteration_count > 2, lambda: scan_output @ x, lambda: scan_output)

    count_flops, matmul_flops = make_flop_counter(run_matmuls), 2 * 4**3
    assert count_flops(jnp.eye(4), 2) == (1 + 2 + 5) * matmul_flops
    assert count_flops(jnp.eye(4), 3) == (1 + 3 + 5 + 1) * matmul_flops


def test_case_in_parts_keeps_completed_parts_and_resumes_with_the_others(monkeypatch, tmp_path):
    measured_names, failing_names = [], {"b/1"}

    def measure_part(name, quick):
        measured_names.append(name)
        if name in failing_names:
            raise RuntimeError(name)
        return len(measured_names)

    def read_parts():
        return json.loads(benchmark_main.get_result_path("long").read_text())["parts"]

    case = SimpleNamespace(
        list_parts=lambda quick: ["a/1", "b/1", "b/2"],
        measure_part=measure_part,
        format_result=lambda result: " ".join(result["parts"]),
    )
    (page := tmp_path / "page.md").write_text("<!-- long -->\n<!-- end -->")
    monkeypatch.setattr(benchmark_main, "import_case", lambda name: case)
    monkeypatch.setattr(benchmark_main, "RESULTS_DIRECTORY", tmp_path)
    monkeypatch.setattr(benchmark_main, "PAGE", page)

    assert benchmark_main.run_case("long", False, ["b/*"], False) == "failed parts: b/1"
    assert read_parts() == {"b/2": 2}
    failing_names.clear()
    assert benchmark_main.run_case("long", False, None, True) is None
    assert read_parts() == {"a/1": 3, "b/1": 4, "b/2": 2}
    assert "a/1 b/1 b/2" in page.read_text()
    benchmark_main.run_case("long", True, None, False)
    benchmark_main.run_case("long", False, ["a/1"], False)
    assert read_parts() == {"a/1": 8, "b/1": 4, "b/2": 2}
    with pytest.raises(SystemExit, match="no part matches 'c/1'"):
        benchmark_main.run_case("long", False, ["c/1"], False)


def test_suite_scores_medians_between_the_random_policy_and_the_best_algorithm():
    returns = {"random": [-500], "ppo": [-100, -90, -500], "sac": [-120], "dqn": [-300]}
    parts = {
        f"reported/{algorithm}/Acrobot-v1": [
            {"held_out_return": x, "steps": 2000, "cpu_seconds": 60} for x in values
        ]
        for algorithm, values in returns.items()
    }
    text = defaults_suite.format_result({"parts": parts})
    assert "2 of 3 pairs (67%)" in text and "Another 21 are unmeasured" in text
    assert "| **1.00** (-100; 2k steps; 60 s) | **0.95** (-120;" in text and "| 0.50 (-300;" in text
    assert defaults_suite.compute_scores({"ppo": -200}, -200) == {"ppo": 0}
