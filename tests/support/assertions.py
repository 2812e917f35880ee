"""Assertions that compare run directories."""

import plywise
from plywise.storage.run_directory import RunDirectory


def assert_same_run(first_run, second_run, *, compare_metrics=True):
    """Asserts that the latest checkpoints, and optionally the metrics, are identical."""
    (first_arrays, _), (second_arrays, _) = (
        RunDirectory(run).load_latest_checkpoint() for run in (first_run, second_run)
    )
    assert first_arrays.keys() == second_arrays.keys()
    for name in first_arrays:
        # An extended run also evaluated, and possibly selected a policy, at its first step limit.
        if compare_metrics or not name.startswith(("episodes/", "selection/")):
            assert first_arrays[name].tobytes() == second_arrays[name].tobytes(), name
    if compare_metrics:
        assert get_reproducible_metrics(first_run) == get_reproducible_metrics(second_run)


def get_reproducible_metrics(run):
    """Returns the metric records of `run` without the columns that differ between equal runs."""
    timing_columns = (
        "seconds",
        "time",
        "speed/steps_per_second",
        "speed/updates_per_second",
        "cluster/waiting",
        "cluster/replaced",
    )
    # Only the final record has `eval/sampled_return`, so an extended run logs it twice.
    ignored_columns = (*timing_columns, "eval/sampled_return")
    return [
        {name: value for name, value in record.items() if name not in ignored_columns}
        for record in plywise.Run(run).history
    ]
