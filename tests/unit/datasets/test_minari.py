"""Datasets that Minari itself wrote, and recordings that Minari itself reads."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import plywise
from plywise import UsageError
from plywise.datasets.dataset import Dataset

minari = pytest.importorskip("minari")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
METADATA_PATH = Path("root/taxi/random-v0/data/metadata.json")


@pytest.fixture(autouse=True)
def _use_local_root(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").absolute()))
    monkeypatch.setattr("minari.storage.hosting.download_dataset", lambda *_, **__: pytest.fail())


@pytest.fixture
def minari_dataset():
    """Two episodes of 3 steps, with action masks in `infos`."""
    name = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    env = minari.DataCollector(gymnasium.make(name, max_episode_steps=3), record_infos=True)
    for seed in range(2):
        _, info = env.reset(seed=seed)
        for _ in range(3):
            *_, info = env.step(int(info["action_mask"].argmax()))
    return env.create_dataset("taxi/random-v0")


def test_id_directory_and_object_give_the_episodes(minari_dataset):
    episodes = list(minari_dataset)
    for data in ("minari/taxi/random-v0", "root/taxi/random-v0", minari_dataset):
        dataset = Dataset(data)
        assert dataset.spec.action_space == gymnasium.spaces.Discrete(6)
        transitions = dataset.read_transitions(dataset.spec)
        for actual, expected in (
            (transitions.observation.argmax(1), [x.observations[:-1] for x in episodes]),
            (transitions.next_observation.argmax(1), [x.observations[1:] for x in episodes]),
            (transitions.action, [x.actions for x in episodes]),
            (transitions.next_action_mask, [x.infos["action_mask"][1:] for x in episodes]),
        ):
            np.testing.assert_equal(actual, np.concatenate(expected))
        assert transitions.truncated.tolist() == [False, False, True] * 2
    dataset = Dataset(minari_dataset.filter_episodes(lambda episode: episode.id == 1))
    assert len(dataset.read_transitions(dataset.spec).reward) == 3


@pytest.mark.usefixtures("minari_dataset")
def test_environment_named_in_the_metadata_is_never_imported(monkeypatch):
    Path("named_module.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    metadata = json.loads(METADATA_PATH.read_text())
    env_spec = json.loads(metadata["env_spec"]) | {"entry_point": "named_module:Env"}
    metadata["env_spec"] = json.dumps(env_spec)
    METADATA_PATH.write_text(json.dumps(metadata))
    Dataset("minari/taxi/random-v0")
    del metadata["action_space"]
    METADATA_PATH.write_text(json.dumps(metadata))
    with pytest.raises(UsageError, match="does not store its action_space"):
        Dataset("minari/taxi/random-v0")
    assert not Path("imported").exists()


@pytest.mark.usefixtures("minari_dataset")
def test_absent_or_damaged_dataset_is_reported_without_a_download():
    with pytest.raises(UsageError, match="never downloads a dataset; run `minari download a-v0`"):
        Dataset("minari/a-v0")
    METADATA_PATH.write_text(json.dumps(json.loads(METADATA_PATH.read_text()) | {"total_steps": 4}))
    with pytest.raises(UsageError, match=r"episode 1 of .* exceeds the total_steps"):
        Dataset("minari/taxi/random-v0")
    METADATA_PATH.with_name("main_data.hdf5").write_text("damaged")
    with pytest.raises(UsageError, match="could not read minari/taxi/random-v0 as a Minari"):
        Dataset("minari/taxi/random-v0")


def test_minari_reads_a_recording():
    recording = plywise.record("random", "CartPole-v1", episodes=3, out="minari/pole/random-v0")
    assert list(minari.list_local_datasets()) == ["pole/random-v0"]
    dataset = minari.load_dataset("pole/random-v0")
    assert dataset.observation_space == gymnasium.make("CartPole-v1").observation_space
    assert [len(episode.observations) - 1 for episode in dataset] == recording.lengths
    assert [episode.rewards.sum() for episode in dataset] == recording.returns
