"""The `connect_four` case for MuZero, pinned to one core."""

from benchmarks.cases.learning.connect_four import format_result, train_and_evaluate_agent

__all__ = ["format_result", "measure_case"]


def measure_case(quick):
    return train_and_evaluate_agent("muzero", quick, core_count=1)
