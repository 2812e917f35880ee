"""The options of a run that are independent of its algorithm."""

import dataclasses
import os
import re
from typing import Any, Literal

from plywise.config.env_kwargs import parse_env_kwargs
from plywise.core.errors import OptionError
from plywise.core.option_conditions import Condition, differs_from, is_set
from plywise.core.options import UNSET, OptionGroup, Options, option
from plywise.core.types import OptionValues
from plywise.datasets.options import DatasetOptions, InMemoryData, normalise_data

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}

NO_ENV = UNSET
"""The environment name of an offline run that has no environment."""

ENV_KWARGS_OPTIONS = ("env_kwargs", "eval_env_kwargs")

USER_CODE_OPTIONS = (
    "algorithm",
    "network",
    "transition_function",
    "reward_function",
    "termination_function",
    "initial_function",
)
"""The options that can contain user code, which must be passed again to use a stored run."""

CLUSTER_OPTIONS = (
    "cluster_wait",
    "cluster_files",
    "cluster_variables",
    "worker_cpus",
    "max_staleness",
    "remote_replay",
)
"""The options that require `cluster`."""
CLUSTER_UPLOAD_OPTIONS = ("cluster_files", "cluster_variables")

RESUME_MUTABLE_OPTIONS = (
    "steps",
    "updates",
    "until",
    "competitive",
    "simulator",
    "device",
    "num_devices",
    "deterministic_ops",
    "workers",
    "step_timeout",
    "eval_every",
    "log_every",
    "checkpoint_every",
    "export_format",
    "compile",
    "cluster",
    *CLUSTER_OPTIONS,
)
"""The options that may change on resume, because they affect neither task nor algorithm."""

PRESET_RUN_OPTIONS = (
    "critic_warmup_steps",
    "num_envs",
    "eval_episodes",
    "eval_opponent",
    "eval_rollouts",
)
"""The remaining run options that an algorithm's defaults or presets may set."""

COMPETITIVE_UNTIL_MESSAGE = (
    "until requires a single score, which competitive agents do not have; set steps instead, or "
    "pass --no-competitive to use the sum of their returns"
)


_HAS_CLUSTER = Condition(lambda x: x.cluster is not None, "without a cluster")
_EVALUATES = differs_from("eval_episodes", 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    steps: int = option(
        100_000, "total environment steps, summed over all environment instances", low=1
    )
    updates: int | None = option(
        None,
        "total gradient updates of an offline algorithm, whose intervals also count updates",
        low=1,
        high=2**31 - 1,
    )
    until: float | None = option(
        None,
        "target mean return; training stops once new evaluation episodes confirm it",
        active_when=_EVALUATES,
    )
    seed: int = option(0, "random seed of the run", low=0, high=2**63 - 1)
    num_envs: int = option(
        8, "number of environment instances that collect in parallel", low=1, high=65_536
    )
    device: Literal["auto", "cpu", "gpu"] = option(
        "auto", "device that trains; auto selects a GPU if the run is estimated to be faster there"
    )
    num_devices: int = option(
        1,
        "number of devices for data-parallel training, which divide the environment instances "
        "and each minibatch",
        low=1,
        high=1024,
        active_when=[
            is_set("compile", "without compile"),
            Condition(lambda x: not x.remote_replay, "with remote_replay"),
        ],
    )
    precision: Literal["float32", "bfloat16"] = option(
        "float32",
        "type of the networks' matrix products and convolutions in training; bfloat16 is mixed "
        "precision, with float32 parameters",
        previous_default="float32",
    )
    deterministic_ops: bool | None = option(
        None,
        "restricts a GPU to deterministic kernels, which exact resuming needs; if unset, true "
        "unless that would slow the JAX environment",
    )
    env_kwargs: dict[str, Any] = option(
        {}, "keyword arguments of the environment, as a JSON object"
    )
    eval_env_kwargs: dict[str, Any] = option(
        {}, "overrides of env_kwargs for evaluation, as a JSON object", active_when=_EVALUATES
    )
    data: tuple[str, ...] | str | InMemoryData | None = option(
        None, "offline dataset: an NPZ, HDF5, CSV or Parquet file, or minari/ID; may be repeated"
    )
    dataset_options = OptionGroup(DatasetOptions, active_when=is_set("data", "without data"))
    start_from: str | None = option(
        None, "run directory whose weights and options initialise this run (warm start)"
    )
    critic_warmup_steps: int | None = option(
        None,
        "environment steps for which PPO or SAC trains only its critic after start_from; if unset, "
        "20,000 and 5,000 after an offline run, and otherwise 0",
        low=0,
        high=2**30,
        active_when=is_set("start_from"),
    )
    workers: int | Literal["auto"] = option(
        "auto",
        "number of worker processes that step the environment instances; auto uses workers "
        "for a slow simulator",
        low=0,
    )
    overlap_learning: bool = option(
        False,
        "collects each rollout during the previous update phase, with a policy lag of one rollout",
        active_when=Condition(lambda x: x.cluster is None, "on a cluster; set max_staleness"),
        previous_default=False,
    )
    step_timeout: float | None = option(
        None,
        "timeout in seconds of an environment's step or reset; exceeding it fails the run",
        above=0,
        high=1e6,
    )
    cluster: str | None = option(None, "HOST:PORT of a Ray cluster for the workers, or auto")
    cluster_wait: float = option(
        30.0,
        "timeout in seconds for connecting to the cluster and acquiring its CPUs",
        above=0,
        high=1e6,
        active_when=_HAS_CLUSTER,
    )
    cluster_files: tuple[str, ...] = option(
        (),
        "files and directories that the environment opens, to upload to the cluster",
        active_when=_HAS_CLUSTER,
    )
    cluster_variables: tuple[str, ...] = option(
        (), "environment variables to send to the cluster's workers", active_when=_HAS_CLUSTER
    )
    worker_cpus: float = option(
        1.0, "number of cluster CPUs reserved per worker", low=0, active_when=_HAS_CLUSTER
    )
    max_staleness: int = option(
        200,
        "maximum policy lag of a worker behind the learner, in updates; 0 is synchronous",
        low=0,
        active_when=_HAS_CLUSTER,
    )
    remote_replay: bool = option(
        False,
        "keeps the replay buffer in a Ray actor instead of the learner process",
        active_when=_HAS_CLUSTER,
    )
    simulator: bool = option(
        False, "declares the environment a simulator, on which actions may be replayed"
    )
    eval_every: int = option(
        5000,
        "environment steps between evaluations; 0 evaluates only at the end",
        low=0,
        active_when=Condition(lambda x: x.eval_episodes or x.fqe_updates, _EVALUATES.reason),
    )
    eval_episodes: int = option(20, "episodes per evaluation; 0 disables evaluation", low=0)
    eval_opponent: Literal["random", "perfect"] = option(
        "random", "evaluation opponent in a board game", active_when=_EVALUATES
    )
    eval_rollouts: int = option(
        32,
        "rollouts per move of the UCT baseline opponent in a board game; 0 disables it",
        low=0,
        active_when=_EVALUATES,
    )
    holdout_fraction: float | None = option(
        None,
        "fraction of the episodes in data that offline training holds out for validation; if "
        "unset, 0.1 without an environment and otherwise 0",
        low=0,
        high=0.9,
    )
    fqe_updates: int | None = option(
        None,
        "gradient updates of each fitted Q evaluation (FQE) in offline training, or 0 for none; if "
        "unset, 10,000 without an environment and otherwise 0",
        low=0,
        high=2**30,
    )
    competitive: bool | None = option(
        None,
        "whether the agents compete, and so have no single score; if unset, inferred from "
        "their rewards",
    )
    log_every: int = option(1000, "environment steps between logged metrics rows", low=1)
    log_info: tuple[str, ...] = option(
        (), "keys of the environment's info dict whose means are logged"
    )
    checkpoint_every: int | str = option(
        "2m",
        "checkpoint interval, in environment steps or as a duration such as 30s, 5m or 1h",
        low=1,
    )
    export_format: Literal["stablehlo", "onnx"] | None = option(
        None, "exports the policy in this format at each checkpoint, named by its update count"
    )
    compile: bool = option(
        True,
        "JIT-compiles training; --no-compile runs eagerly and slowly, for debugging",
        active_when=[
            Condition(lambda x: x.cluster is None, "on a cluster"),
            Condition(lambda x: not x.export_format, "when export_format is set"),
        ],
    )

    def _convert_values(self) -> None:
        for name in ENV_KWARGS_OPTIONS:
            object.__setattr__(self, name, parse_env_kwargs(getattr(self, name), name))
        if isinstance(self.start_from, os.PathLike):
            object.__setattr__(self, "start_from", os.fspath(self.start_from))
        object.__setattr__(self, "data", data := normalise_data(self.data))
        if self.cluster == UNSET:
            object.__setattr__(self, "cluster", None)
        super()._convert_values()
        # One path stays a string, which is how runs store it.
        object.__setattr__(self, "data", data)
        # The training loop counts steps, and a step of an offline run is one update.
        object.__setattr__(self, "steps", self.updates or self.steps)

    @property
    def budget_name(self) -> Literal["steps", "updates"]:
        """The option that sets the length of the run."""
        return "updates" if self.updates else "steps"

    def validate_combination(self) -> None:
        self._validate_cluster_options()
        self.parse_checkpoint_seconds()
        if self.competitive and self.until is not None:
            raise OptionError("until", COMPETITIVE_UNTIL_MESSAGE)
        if self.workers != "auto" and self.workers > self.num_envs:
            raise OptionError(
                "workers",
                f"workers must be at most num_envs, which is {self.num_envs}; got {self.workers}",
            )

    def _validate_cluster_options(self) -> None:
        if self.cluster is None:
            return
        # Ray would start a new cluster for `local`, and use Ray Client for a `ray://` address.
        if not re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", self.cluster):
            raise OptionError(
                "cluster",
                "cluster must be the HOST:PORT that `ray start --head` printed, or auto for the "
                f"cluster that this host has joined; got {self.cluster!r}",
            )
        if self.workers in ("auto", 0):
            raise OptionError(
                "cluster", "cluster requires an explicit number of workers, as in --workers 4"
            )
        if self.worker_cpus > 1 and self.worker_cpus % 1:
            raise OptionError(
                "worker_cpus", f"worker_cpus above 1 must be an integer, got {self.worker_cpus}"
            )

    def parse_checkpoint_seconds(self) -> float | None:
        """Returns `checkpoint_every` in seconds, or None if it is a step count."""
        if isinstance(self.checkpoint_every, int):
            return None
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh])", self.checkpoint_every)
        if not match:
            raise OptionError(
                "checkpoint_every",
                "checkpoint_every must be a number of steps or a duration such as 30s, 5m or 1h, "
                f"got {self.checkpoint_every!r}",
            )
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def get_mutable_options(record: OptionValues) -> tuple[str, ...]:
    """Returns the options that may change when the run with the configuration `record` resumes.

    An offline run identifies its dataset by a fingerprint, so the files may move.
    """
    return (*RESUME_MUTABLE_OPTIONS, *["data"] * ("updates" in record))


def pop_user_code_options[Value](options: dict[str, Value]) -> dict[str, Value]:
    """Removes the entries in `USER_CODE_OPTIONS` from `options` and returns them."""
    return {name: options.pop(name) for name in USER_CODE_OPTIONS if name in options}
