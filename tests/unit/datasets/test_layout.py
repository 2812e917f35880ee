"""Arrays in the NPZ layout or with D4RL's names: row order, episode ends, gaps and masks."""

import numpy as np
import pytest
from dataset_helpers import LOG_SPEC, assert_same_transitions, load_log, make_log, select_rows
from gymnasium import spaces

from plywise import UsageError
from plywise.core.spec import Spec
from plywise.datasets.episodes import find_episode_offsets
from plywise.datasets.fingerprint import compute_dataset_fingerprint

INDEX_NAMES = "episodes", "steps"
SHUFFLED_ROWS = [4, 7, 0, 5, 2, 6, 3, 1]


def get_rows(flags):
    return np.flatnonzero(flags).tolist()


def test_rows_without_next_observations_take_the_following_row(caplog):
    transitions = load_log(make_log("next_observations", *INDEX_NAMES))
    # The truncated row has no successor, and a terminal row needs none.
    assert transitions.observation[:, 0].tolist() == [0.5, 1.5, 2.5, 10.5, 11.5, 20.5, 21.5]
    assert transitions.next_observation[:, 0].tolist() == [1.5, 2.5, 2.5, 11.5, 12.5, 21.5, 21.5]
    assert transitions.reward.tolist() == [0.25, 1.25, 2.25, 3.25, 4.25, 6.25, 7.25]
    assert (get_rows(transitions.terminated), get_rows(transitions.truncated)) == ([2, 6], [4])
    assert get_rows(transitions.extras) == [0, 3, 5]
    assert find_episode_offsets(transitions).tolist() == [0, 3, 5, 7]
    assert not caplog.text


@pytest.mark.parametrize("excluded_names", [(), ("next_observations",)])
@pytest.mark.parametrize("file_name", [None, "log.npz", "log.hdf5"])
def test_d4rl_names_give_the_same_transitions(excluded_names, file_name):
    data = make_log(*INDEX_NAMES, *excluded_names)
    expected = load_log(data)
    data["terminals"], data["timeouts"] = data.pop("terminations"), data.pop("truncations")
    data |= {"infos/qpos": np.zeros((8, 3)), "metadata/iteration": np.array(5)}
    if file_name == "log.npz":
        np.savez(file_name, **data)
    elif file_name:
        with pytest.importorskip("h5py").File(file_name, "w") as file:
            file.update(data)
    assert_same_transitions(load_log(file_name or data), expected)


@pytest.mark.parametrize("excluded_names", [(), ("next_observations",), ("truncations",)])
def test_episode_and_step_numbers_restore_the_order(excluded_names):
    data = make_log(*excluded_names)
    expected = load_log(make_log(*INDEX_NAMES, *{*excluded_names} - {"truncations"}))
    assert_same_transitions(load_log(select_rows(data, SHUFFLED_ROWS)), expected)
    data["episodes"] = np.array(["a", "b", "c"])[data["episodes"]]
    assert_same_transitions(load_log(select_rows(data, SHUFFLED_ROWS)), expected)


def test_unique_times_restore_the_order_without_episode_numbers():
    data = make_log("next_observations", *INDEX_NAMES)
    times = np.datetime64("2026-01-01T00:00") + np.array([0, 5, 10, 60, 65, 70, 200, 205], "m8[m]")
    shuffled_data = select_rows(data | {"steps": times}, SHUFFLED_ROWS)
    assert_same_transitions(load_log(shuffled_data), load_log(data))


@pytest.mark.parametrize("flagged_row", ["last step", "final observation"])
@pytest.mark.parametrize("excluded_names", [(), INDEX_NAMES])
def test_row_without_action_and_reward_is_the_final_observation(
    flagged_row, excluded_names, caplog
):
    log = make_log(*excluded_names)
    data = select_rows(log, [0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 7])
    final_rows = np.array([3, 7, 10])
    data["observations"][final_rows] = data.pop("next_observations")[final_rows]
    data["actions"][final_rows] = data["rewards"][final_rows] = np.nan
    for name in ("terminations", "truncations"):
        data[name] = data[name].astype(float)
        if flagged_row == "last step":
            data[name][final_rows] = np.nan
        else:
            data[name][final_rows - 1] = 0
    if "steps" in data:
        data["steps"][final_rows] += 1
    assert_same_transitions(load_log(data), load_log(log))
    assert not caplog.text


def test_skipped_step_is_a_reported_truncation(caplog):
    data = make_log("next_observations") | {"steps": np.array([0, 1, 2, 0, 3, 4, 0, 1])}
    transitions = load_log(data)
    assert transitions.observation[:, 0].tolist() == [0.5, 1.5, 2.5, 11.5, 20.5, 21.5]
    assert get_rows(transitions.extras) == [0, 4]
    assert "has 1 gaps" in caplog.text and "follows row 3" in caplog.text


def test_unmarked_end_with_next_observations_is_a_reported_truncation(caplog):
    assert get_rows(load_log(make_log("truncations", *INDEX_NAMES)).truncated) == [5]
    assert "the first is row 5. Each is a gap or an unmarked episode end" in caplog.text


def test_shuffled_transitions_are_separate_and_reported(caplog):
    transitions = load_log(select_rows(make_log("steps"), SHUFFLED_ROWS))
    assert (transitions.terminated | transitions.truncated).all() and not transitions.extras.any()
    assert "rows are out of order" in caplog.text


def make_circular_log(angles, *flag_names):
    observations = np.column_stack([np.sin(angles), np.cos(angles)])
    names = "actions", "rewards", "terminations", *flag_names
    return dict.fromkeys(names, np.zeros(len(angles))) | {"observations": observations}


ANGLES = np.arange(200) / 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            make_circular_log(ANGLES + 3 * (ANGLES >= 10), "truncations"),
            "jumps after 1 rows that do not end an episode.* the first is row 99",
        ),
        (
            make_circular_log(np.random.default_rng(0).permutation(ANGLES), "truncations"),
            "may be out of order",
        ),
        (make_circular_log(ANGLES), "unmarked time limits"),
    ],
)
def test_unconfirmed_successors_require_step_numbers_or_an_option(data, message, caplog):
    with pytest.raises(UsageError, match=f"{message}.* set assume_consecutive"):
        load_log(data)
    expected = load_log(data | {"episodes": np.zeros(200), "steps": np.arange(200)})
    assert_same_transitions(load_log(data, assume_consecutive=True), expected)
    assert not caplog.text


def test_smooth_log_with_both_end_flags_needs_no_option():
    assert len(load_log(make_circular_log(ANGLES, "truncations")).reward) == 199


@pytest.mark.parametrize("excluded_names", [(), ("next_observations",)])
def test_unique_times_that_restart_do_not_interleave_episodes(excluded_names):
    data = make_log(*INDEX_NAMES, *excluded_names)
    times = make_log()["steps"] + np.arange(8) / 1000
    assert_same_transitions(load_log(data | {"steps": times}), load_log(data))


@pytest.mark.parametrize(
    ("names", "episode_end", "terminal_rows"),
    [
        (["dones", "truncations"], None, [2, 7]),
        (["dones"], "termination", [2, 5, 7]),
        (["dones"], "truncation", []),
        (["episodes"], "termination", [2, 5, 7]),
        (["episodes", "truncations"], "termination", [2, 7]),
        (["episodes"], "truncation", []),
    ],
)
def test_kind_of_episode_end_comes_from_flags_or_option(names, episode_end, terminal_rows):
    log = make_log()
    log["dones"] = log["terminations"] | log["truncations"]
    data = make_log("terminations", "truncations", *INDEX_NAMES) | {x: log[x] for x in names}
    transitions = load_log(data, episode_end=episode_end)
    assert get_rows(transitions.terminated) == terminal_rows
    assert find_episode_offsets(transitions).tolist() == [0, 3, 6, 8]


LOG = make_log("next_observations")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_log("terminations"), "terminations in the data is missing.* set episode_end"),
        (
            make_log("terminations", "truncations") | {"dones": np.ones(8) * (LOG["steps"] == 9)},
            "dones in the data does not say whether",
        ),
        (LOG | {"terminals": np.zeros(8)}, "both terminals and terminations"),
        (LOG | {"next_observation": np.zeros(8)}, "did you mean 'next_observations'"),
        (select_rows(LOG, [0, 1, 1, 2]), "contains 1 twice in one episode, in row 1 and row 2"),
        (
            select_rows(make_log("next_observations", "steps"), [0, 3, 1]),
            "returns to an earlier episode in row 2",
        ),
        (
            select_rows(make_log("next_observations", "steps"), [2, 1, 0]),
            "row 0 .* is flagged as the end .* out of order",
        ),
        (
            make_log("next_observations", "episodes", "truncations"),
            "goes from 2 to 0 in row 6, .* the end is unmarked",
        ),
        (select_rows(LOG, [0, 3]), "contains no transition"),
        (LOG | {"rewards": np.zeros(7)}, "rewards in the data has 7 rows, but observations has 8"),
        (LOG | {"steps": np.full(8, np.nan)}, "steps in the data contains nan in row 0"),
        (LOG | {"episodes": LOG["episodes"] + 1e18}, "float64 merges IDs"),
        (LOG | {"steps": np.zeros((8, 2))}, "expected one value per step"),
        (
            select_rows(LOG | {"actions": np.eye(8)[6] * 2}, SHUFFLED_ROWS),
            r"contains 2.0 in row 5, which is not in the action space",
        ),
        (
            LOG | {"rewards": np.where(LOG["steps"] == 1, np.nan, 0)},
            "rewards in the data contains nan in row 1",
        ),
        (LOG | {"action_masks": np.ones((8, 2))}, "has no discrete action"),
        (LOG | {"spec": "{}"}, "spec in the data is not one that `plywise record` wrote"),
        ([LOG, 3], r"data\[1\] must be a path, a dict of arrays"),
        ([], "at least one dataset"),
        ("absent.npz", "could not read absent.npz: .*No such file"),
    ],
)
def test_invalid_logs_are_rejected_with_their_cause(data, message):
    with pytest.raises(UsageError, match=message):
        load_log(data)


@pytest.mark.parametrize(
    "options",
    [
        {"episode_end": "truncation"},
        {"assume_consecutive": True},
        {"reward_column": "r"},
        {"csv_decimal": "comma"},
        {"action_type": "continuous"},
    ],
)
def test_option_that_describes_nothing_is_rejected(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} has no effect"):
        load_log(make_log(), **options)


def test_masks_come_from_their_arrays_or_the_observation():
    masks, next_masks = np.array([[1, 0], [0, 1]]), np.array([[0, 1], [0, 0]])
    space = spaces.Dict(action_mask=spaces.MultiBinary(2))
    spec = Spec(observation_space=space, action_space=spaces.Discrete(2))
    data = {
        "observations": {"action_mask": masks},
        "next_observations": {"action_mask": next_masks},
    }
    data |= {"actions": [0, 1], "rewards": [0, 0], "terminations": [0, 1]}
    transitions = load_log(data, spec)
    assert transitions.action_mask.tolist() == [[True, False], [False, True]]
    assert transitions.next_action_mask.tolist() == [[False, True], [True, True]]
    for overrides, message in (
        ({"action_masks": masks}, "both action_masks and next_action_masks"),
        ({"actions": [0, 0]}, r"contains \[False  True\] in row 1, .* allows the row's action"),
        ({"action_masks": masks, "next_action_masks": 0 * masks}, "row 0, .* allows any action"),
    ):
        with pytest.raises(UsageError, match=message):
            load_log(data | overrides, spec)


def test_discrete_observations_are_validated_except_after_a_termination():
    spec = Spec(observation_space=spaces.Discrete(2, start=1), action_space=LOG_SPEC.action_space)
    data = {
        "observations": [1, 2],
        "next_observations": [2, 7],
        "actions": [0, 0],
        "rewards": [0, 0],
    }
    assert load_log(data | {"terminations": [0, 1]}, spec).next_observation.tolist() == [[0, 1]] * 2
    with pytest.raises(
        UsageError, match="contains 7 in row 1, which is not in the observation space"
    ):
        load_log(data | {"terminations": [0, 0]}, spec)


def test_sources_are_concatenated_and_never_modified():
    data = {name: x.astype(np.float32) for name, x in make_log(*INDEX_NAMES).items()}
    data["next_observations"][2] = np.nan
    for array in data.values():
        array.flags.writeable = False
    transitions = load_log([select_rows(data, [0, 1]), data])
    assert find_episode_offsets(transitions).tolist() == [0, 2, 5, 8, 10]


def test_fingerprint_depends_on_the_values_but_not_the_format():
    np.savez("log.npz", **make_log(*INDEX_NAMES))
    sources = "log.npz", make_log(), make_log() | {"rewards": np.arange(8) + 0.26}
    first, second, third = (compute_dataset_fingerprint(load_log(x)) for x in sources)
    assert first == second != third
