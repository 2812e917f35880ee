"""Loads the dataset of an offline run, and checks that a resumed run gets the same one."""

import numpy as np

from plywise.agents.offline.fqe import RewardSummary
from plywise.config.run_options import RunOptions
from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.datasets.dataset import Dataset
from plywise.datasets.fingerprint import compute_dataset_fingerprint
from plywise.replay.dataset_replay import make_dataset_storage, pack_dataset
from plywise.replay.windows import RecordStorage
from plywise.storage.run_directory import RunDirectory
from plywise.training.offline.logged_episodes import LoggedEpisodes


class OfflineDataset:
    """The packed rows and the statistics of `data`. It keeps no other copy of the transitions."""

    def __init__(self, options: RunOptions, spec: Spec | None):
        """Without the `spec` of an environment, the spaces are those of the dataset."""
        source = Dataset(options.data, options.dataset_options)
        self.spec = spec or source.spec
        transitions = source.read_transitions(self.spec)
        del source
        self.fingerprint = compute_dataset_fingerprint(transitions)
        self.masked_actions = ~transitions.action_mask.all(0)
        """For each entry of the action mask, whether it is ever false."""
        self.episodes, rewards = LoggedEpisodes(transitions), transitions.reward
        self.reward_summary = RewardSummary(
            mean=float(rewards.mean(dtype=np.float64)),
            variance=float(rewards.var(dtype=np.float64)),
            minimum=float(rewards.min()),
            maximum=float(rewards.max()),
            termination_rate=float(transitions.terminated.mean()),
        )
        self._rows, self.layout, self.slots = pack_dataset(transitions)
        self.byte_count = sum(x.nbytes for x in self._rows)

    def move_to_devices(self) -> RecordStorage:
        """Returns the rows on the current devices, and releases the NumPy arrays."""
        storage = make_dataset_storage(self._rows)
        del self._rows
        return storage


def check_dataset_fingerprint(run_directory: RunDirectory, fingerprint: str | None) -> None:
    """Raises `UsageError` if the run was trained offline on a dataset with another fingerprint."""
    stored_fingerprint = run_directory.read_fingerprints().get("dataset")
    if stored_fingerprint and stored_fingerprint != fingerprint:
        raise UsageError(
            f"data is not the dataset that {run_directory} was trained on: its fingerprint is "
            f"{fingerprint}, and the stored one is {stored_fingerprint}. Pass the original data, "
            "or train on the new data in a new run, with start_from to keep the weights"
        )
