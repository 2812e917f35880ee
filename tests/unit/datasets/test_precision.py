"""The float32 precision check on a dataset that is too large to test completely."""

import numpy as np
import pytest
from dataset_helpers import load_log

from plywise import UsageError
from plywise.envs.guards import precision

ROW_COUNT, EPISODE_LENGTH = 4000, 5


def make_offset_log(offsets):
    observations = np.column_stack([1.8e9 + offsets, np.arange(ROW_COUNT) / 100])
    return dict.fromkeys(["actions", "rewards", "terminations"], np.zeros(ROW_COUNT)) | {
        "observations": observations,
        "episodes": np.arange(ROW_COUNT) // EPISODE_LENGTH,
        "steps": np.arange(ROW_COUNT) % EPISODE_LENGTH,
    }


@pytest.fixture(autouse=True)
def limit_sample_count(monkeypatch):
    monkeypatch.setattr(precision, "MAX_RECORDED_SAMPLES", 8)


def test_lost_signal_is_rejected_in_rows_as_wide_as_the_sample_limit():
    with pytest.raises(UsageError, match="cannot observe that variation"):
        load_log(make_offset_log(np.random.default_rng(0).normal(size=ROW_COUNT)))


def test_counter_is_only_reported_in_episodes_shorter_than_the_stride(caplog):
    load_log(make_offset_log(np.arange(ROW_COUNT) % EPISODE_LENGTH))
    assert "cannot observe that variation" in caplog.text
