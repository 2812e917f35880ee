"""Defines `RunConfig`, which is resolved from defaults, a preset, a TOML file and arguments."""

import contextlib
import dataclasses
import functools
import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from plywise.agents import registry
from plywise.config.env_kwargs import is_object_placeholder, serialise_env_kwargs
from plywise.config.offline_validation import validate_offline_options
from plywise.config.run_options import ENV_KWARGS_OPTIONS, NO_ENV, USER_CODE_OPTIONS, RunOptions
from plywise.config.scaling import Placement, scale_defaults
from plywise.core.agent import Algorithm
from plywise.core.errors import OptionError, UnusedOptionError, UsageError, make_unknown_name_error
from plywise.core.options import UNSET, USER_OBJECT_PREFIX, MissingFunction, to_flag
from plywise.core.spec import Spec
from plywise.core.types import JsonObject, JsonValue, OptionValues
from plywise.envs.registry import add_map_to_kwargs


def read_config(path: Path) -> dict[str, Any]:
    """Returns the contents of the TOML file at `path`, or raises `UsageError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UsageError(f"could not read {path}: its values are nested too deeply") from None
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"could not read {path} as UTF-8 TOML: {error}") from error


def format_config(values: dict[str, object]) -> str:
    """Returns `values` as a TOML document."""
    # Mappings are written as JSON strings, because TOML cannot represent null.
    encoded_mappings = {name: json.dumps(x) for name, x in values.items() if isinstance(x, dict)}
    return tomli_w.dumps(values | encoded_mappings)


@contextlib.contextmanager
def add_config_line_context(path: str | Path | None, names: Collection[str]) -> Iterator[None]:
    """Prefixes `path` and a line number to an `OptionError` about an option in `names`."""
    try:
        yield
    except OptionError as error:
        if path is None or (name := error.option_name) not in names:
            raise
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
        key_pattern = re.compile(rf"""\s*\[*["']?{re.escape(name)}["']?\s*[=.\]]""")
        line_number = next(
            (index for index, line in enumerate(lines, 1) if key_pattern.match(line)), 1
        )
        raise OptionError(name, f"{path}, line {line_number}: {error}") from error


def serialise_options(values: OptionValues) -> JsonObject:
    """Returns `values` as TOML data, omitting None and using placeholders for objects."""

    def serialise_value(value: object) -> JsonValue:
        if type(value) is tuple:
            return list(value)
        if isinstance(value, int | float | str | dict):
            return value
        # The name is included so that runs with different networks are not grouped as seeds of one
        # configuration.
        return f"{USER_OBJECT_PREFIX} {getattr(value, '__name__', '')}".rstrip() + ">"

    return {name: serialise_value(value) for name, value in values.items() if value is not None}


def fill_defaults(record: dict[str, Any], algorithm: type | None = None) -> dict[str, Any]:
    """Returns the run's `record` with defaults for the options added after it was written."""
    return fill_algorithm_defaults(RunOptions.get_previous_defaults() | record, algorithm)


def fill_algorithm_defaults(record: dict[str, Any], algorithm: type | None) -> dict[str, Any]:
    """Returns `record` with defaults for the algorithm options that it lacks.

    `algorithm` is the algorithm class. If it is None, the class is looked up by the recorded name.
    """
    if not algorithm and str(record.get("algorithm")) not in registry.ALGORITHMS:
        return record
    algorithm_class = registry.resolve_algorithm_class(algorithm or record["algorithm"])
    defaults = serialise_options(
        algorithm_class().to_dict() | algorithm_class.get_previous_defaults()
    )
    return record | {name: value for name, value in defaults.items() if name not in record}


def make_options_metadata(values: OptionValues) -> JsonObject:
    """Returns the options and function names to store in a policy or model file.

    Other Python objects, such as an optimiser, affect only training and are omitted.
    """
    options = {
        name: x for name, x in serialise_options(values).items() if not is_object_placeholder(x)
    }
    return {"options": options, "functions": [name for name, x in values.items() if callable(x)]}


def restore_options(metadata: Mapping[str, Any], functions: OptionValues) -> dict[str, Any]:
    """Returns the options in `metadata`, from `make_options_metadata`, plus `functions`."""
    for name in functions.keys() - metadata["functions"]:
        raise UnusedOptionError(name, "on a policy or model that was trained without it")
    return (
        metadata["options"]
        | {name: MissingFunction(name) for name in metadata["functions"]}
        | functions
    )


def format_differences(
    stored_options: dict[str, object],
    requested_options: dict[str, object],
    ignored_names: Collection[str] = (),
) -> str:
    """Describes the options with different stored and requested values, except `ignored_names`."""
    return "; ".join(
        f"{name} is {stored_options.get(name)!r} in the stored configuration and "
        f"{requested_options.get(name)!r} in the request"
        for name in stored_options | requested_options
        if name not in ignored_names and stored_options.get(name) != requested_options.get(name)
    )


def _pop_run_options[Value](values: dict[str, Value]) -> dict[str, Value]:
    return {name: values.pop(name) for name in RunOptions.get_names() if name in values}


def _get_preset(
    algorithm_class: type[Algorithm], env: str, spec: Spec | None, *, use_preset: bool
) -> dict[str, Any]:
    """Returns the algorithm's run defaults, and with `use_preset` its preset for `env`."""
    name = registry.get_algorithm_name(algorithm_class)
    preset = registry.get_preset(name, env, spec) if use_preset else {}
    return algorithm_class.run_defaults | preset


def _round_up_num_envs(run_values: dict[str, Any]) -> int:
    """Returns the preset or default `num_envs`, rounded up to a multiple of `workers`."""
    num_envs, worker_count = (
        run_values.get("num_envs", RunOptions.num_envs),
        run_values.get("workers"),
    )
    return (
        num_envs + -num_envs % worker_count
        if isinstance(worker_count, int) and worker_count > 0
        else num_envs
    )


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The resolved algorithm, environment name and options of one run."""

    algorithm: Algorithm
    env: str
    run_options: RunOptions
    overrides: dict[str, object]
    """The options that were set explicitly, by arguments or in a TOML file."""
    use_preset: bool
    inherited_options: dict[str, object]
    """The options of the `start_from` run, which override the preset."""
    serialised_kwargs: dict[str, JsonObject]
    """`env_kwargs` and `eval_env_kwargs`, serialised before an environment can mutate them."""
    dropped_options: dict[str, UnusedOptionError]
    """The preset, inherited and sampled options that were dropped as inactive."""
    env_defaults: dict[str, object] = dataclasses.field(default_factory=dict)
    """The options that the environment implies, which override the preset."""
    planned_steps: int | None = None
    """The final `steps` of a run that pauses earlier. Its defaults and device depend on this."""

    @classmethod
    def from_options(
        cls,
        algorithm_source: str | type,
        env: str,
        overrides: dict[str, object],
        *,
        use_preset: bool,
        spec: Spec | None = None,
        inherited_options: dict[str, object] | None = None,
        sampled_options: Mapping[str, object] | None = None,
        env_defaults: dict[str, object] | None = None,
        scaled_defaults: Mapping[str, object] | None = None,
    ) -> Self:
        """Merges defaults, preset, `inherited_options` and `overrides`, in increasing priority.

        Without `spec`, the presets that depend on it are not applied, but the result suffices to
        create the environment. `sampled_options` are a tuning trial's, with priority just below
        `overrides`. An inactive option is rejected if it is in `overrides`, and otherwise dropped.
        `scaled_defaults` replace defaults and presets.
        """
        algorithm_class = registry.resolve_algorithm_class(algorithm_source)
        known_names = RunOptions.get_names() + algorithm_class.get_names()
        inherited_options, sampled_options = inherited_options or {}, sampled_options or {}
        for option_name, value in (inherited_options | overrides).items():
            if option_name not in known_names:
                if isinstance(value, dict):
                    raise OptionError(
                        option_name,
                        f"unknown table {option_name!r}; every option must be at the top level",
                    )
                raise make_unknown_name_error("option", option_name, known_names)
            if is_object_placeholder(value):
                raise OptionError(
                    option_name,
                    f"this run's {option_name} was a Python object, which a run directory "
                    f"does not store; pass it again, as {option_name}=..."
                    + f" or {to_flag(option_name)} file.py:function"
                    * (option_name in USER_CODE_OPTIONS),
                )
        preset = _get_preset(algorithm_class, env, spec, use_preset=use_preset)
        if inherited_options:
            preset = {
                option_name: x
                for option_name, x in preset.items()
                if option_name in RunOptions.get_names()
            }
        preset |= (env_defaults or {}) | inherited_options
        algorithm_candidates = {**preset, **(scaled_defaults or {}), **sampled_options}
        algorithm_overrides = dict(overrides)
        run_candidates, run_overrides = map(
            _pop_run_options, (algorithm_candidates, algorithm_overrides)
        )
        is_on_cluster = overrides.get("cluster") not in (None, UNSET)
        if is_on_cluster and "num_envs" not in {*overrides, *sampled_options}:
            run_candidates["num_envs"] = _round_up_num_envs(run_candidates | run_overrides)
        run_options, dropped_run_options = RunOptions.resolve_values(run_overrides, run_candidates)
        run_options = dataclasses.replace(
            run_options, env_kwargs=add_map_to_kwargs(env, run_options.env_kwargs)
        )
        validate_offline_options(algorithm_class, env, run_options, overrides)
        algorithm, dropped_options = algorithm_class.resolve_values(
            algorithm_overrides, algorithm_candidates, spec
        )
        if spec:
            algorithm.build(spec)
            for error in algorithm.find_inactive_options(spec):
                raise error
        kwargs = {
            name: serialise_env_kwargs(getattr(run_options, name)) for name in ENV_KWARGS_OPTIONS
        }
        dropped_options |= dropped_run_options
        return cls(
            algorithm,
            env,
            run_options,
            overrides,
            use_preset,
            inherited_options,
            kwargs,
            dropped_options,
            env_defaults or {},
        )

    @property
    def task_name(self) -> str:
        """The name of the environment or, without one, of the dataset."""
        if self.env != NO_ENV:
            return self.env
        data = self.run_options.data
        return Path(data).stem if isinstance(data, str) else "dataset"

    def replace_seed(self, seed: int) -> Self:
        run_options = dataclasses.replace(self.run_options, seed=seed)
        return dataclasses.replace(
            self, run_options=run_options, overrides=self.overrides | {"seed": seed}
        )

    def apply_spec_presets(self, spec: Spec, placement: Placement | None = None) -> Self:
        """Returns the configuration resolved again with the defaults that depend on `spec`.

        `placement` resolves a `device` of auto, and enables the defaults that depend on the device.
        """
        resolve_config = functools.partial(
            self.from_options,
            type(self.algorithm),
            self.env,
            self.overrides | {"env_kwargs": self.run_options.env_kwargs},
            use_preset=self.use_preset,
            spec=spec,
            env_defaults=self.env_defaults,
            inherited_options=self.inherited_options,
        )
        config = resolve_config()
        if placement and (device := config.run_options.device) != "auto":
            placement = placement._replace(platform=device)
        fixed_names = {*self.overrides, *self.inherited_options}
        preset = _get_preset(type(self.algorithm), self.env, spec, use_preset=self.use_preset)
        if scaled_defaults := scale_defaults(
            config.algorithm,
            dataclasses.replace(
                config.run_options, steps=self.planned_steps or config.run_options.steps
            ),
            spec,
            placement,
            fixed_names,
            preset.get("num_envs", RunOptions.num_envs),
        ):
            config = resolve_config(scaled_defaults=scaled_defaults)
        run_options = config.run_options
        if placement:
            run_options = dataclasses.replace(run_options, device=placement.platform)
        return dataclasses.replace(
            config,
            run_options=run_options,
            serialised_kwargs=self.serialised_kwargs,
            planned_steps=self.planned_steps,
        )

    def to_record(self) -> dict[str, Any]:
        """Returns all resolved options as the flat mapping that config.toml stores."""
        name = registry.get_algorithm_name(self.algorithm)
        values = self.run_options.to_dict() | self.algorithm.to_dict()
        values |= self.serialised_kwargs
        if self.run_options.updates:
            del values["steps"]
        # None is written as `UNSET` where omitting the option would restore its default or preset.
        defaults = type(self.algorithm)().to_dict() | registry.merge_candidate_presets(
            name, self.env
        )
        unset_values = {
            option_name: UNSET
            for option_name, x in values.items()
            if x is None and defaults.get(option_name) is not None
        }
        return {"algorithm": name, "env": self.env} | serialise_options(values | unset_values)

    def to_toml(self) -> str:
        return format_config(self.to_record())
