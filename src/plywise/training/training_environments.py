"""Opens a run's environments, and selects its devices, which depend on each other."""

import contextlib
import dataclasses
import functools

from plywise.config.run_config import RunConfig
from plywise.config.spec_resolution import resolve_for_spec
from plywise.core.devices import use_devices
from plywise.core.spec import Spec
from plywise.envs.factory import EnvFactory
from plywise.envs.registry import EnvSource
from plywise.training.device_selection import get_initial_device, select_devices
from plywise.training.goal_relabeller import is_goal_conditioned
from plywise.training.vector_env_options import get_env_defaults


class TrainingEnvironments:
    """The environment factories of a run, and the devices that its size selects."""

    def __init__(self, config: RunConfig, env: EnvSource | Spec, exit_stack: contextlib.ExitStack):
        """Until `exit_stack` closes, the factories are open and this thread uses the devices.

        `env` is the spec of the dataset if the run has no environment.
        """
        self.config, self._env, self._exit_stack = config, env, exit_stack
        self.factories: list[EnvFactory] = []
        options = config.run_options
        with use_devices([initial_device := get_initial_device(options)]):
            source = (
                env
                if isinstance(env, Spec)
                else self.open_factory(options.env_kwargs, options.log_info)
            )
        env_factory, self.spec = (
            (None, source) if isinstance(source, Spec) else (source, source.spec)
        )
        self._env_defaults = get_env_defaults(env_factory) if env_factory else {}
        if env_factory and getattr(type(config.algorithm), "her", False) is None:
            is_unset = config.algorithm.to_dict()["her"] is None
            # `run_jobs` sets this default to false after a `GoalMethodError`.
            may_enable = config.env_defaults.get("her", True)
            self._env_defaults["her"] = may_enable and is_goal_conditioned(
                env_factory, warn=is_unset
            )
        config = dataclasses.replace(config, env_defaults=self._env_defaults)
        self.device_selection = selection = select_devices(
            options, source, functools.partial(resolve_for_spec, config, self.spec)
        )
        exit_stack.enter_context(
            use_devices(selection.devices, is_deterministic=selection.is_deterministic)
        )
        if (
            env_factory
            and selection.placement.has_jax_env
            and selection.devices[0] != initial_device
        ):
            # Its arrays, and possibly its implementation, belong to the device that created it.
            env_factory.close()
            env_factory = self.open_factory(options.env_kwargs, options.log_info)
            self.spec = env_factory.spec
        self.training_factory = env_factory
        self.config = resolve_for_spec(config, self.spec, selection.placement)
        """The configuration with the defaults for this environment and these devices."""

    def open_factory(
        self, env_kwargs: dict[str, object], info_keys: tuple[str, ...] = ()
    ) -> EnvFactory:
        """Returns a new factory. Only the first may override a default `num_envs`."""
        assert not isinstance(self._env, Spec)
        config, options = self.config, self.config.run_options
        is_num_envs_set = "num_envs" in config.overrides | config.inherited_options
        env_factory = EnvFactory(
            self._env,
            env_kwargs,
            simulator=options.simulator,
            info_keys=info_keys,
            workers=0 if options.cluster else options.workers,
            restorable=config.algorithm.requirements.simulator_access != "none",
            step_timeout=options.step_timeout,
            num_envs=options.num_envs if is_num_envs_set or self.factories else None,
            default_num_envs=options.num_envs,
        )
        self.factories.append(self._exit_stack.enter_context(env_factory))
        return env_factory

    def resolve_config(self, config: RunConfig) -> RunConfig:
        """Returns `config` with the defaults for this environment and these devices."""
        config = dataclasses.replace(config, env_defaults=self._env_defaults)
        return config.apply_spec_presets(self.spec, self.device_selection.placement)
