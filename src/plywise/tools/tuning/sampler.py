"""Samples and prunes trials with Optuna.

The Optuna study is rebuilt from the stored trials for each decision. There is no other state, so a
resumed study makes the same choices as an uninterrupted one.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.trial import TrialState

from plywise.config.run_config import RunConfig
from plywise.core.errors import UnusedOptionError, UsageError
from plywise.core.spec import Spec
from plywise.core.types import OptionValues
from plywise.tools.tuning.search_space import (
    SearchSpace,
    decode_point,
    encode_point,
    make_distributions,
)
from plywise.tools.tuning.study_store import Trial

RANDOM_TRIALS = 8
TRIALS_BEFORE_PRUNING = 5
MAX_TPE_SAMPLES, MAX_SAMPLES = 5, 300
VALIDATION_SAMPLES = 100

logger = logging.getLogger("plywise")


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class TrialSampler:
    def __init__(
        self, defaults: RunConfig, spec: Spec, space: SearchSpace, custom_names: Sequence[str]
    ):
        """Drops inactive options from `space`, or rejects them if they are in `custom_names`."""
        self._defaults, self._spec, self.space = defaults, spec, space
        inactive_options, errors = self._find_inactive_options()
        invalid_note = f"some combinations are invalid: {errors[0]}" if errors else ""
        for name in inactive_options.keys() & custom_names:
            raise UsageError(
                f"in the search space: {inactive_options[name]}"
                f"{invalid_note and '. Also, '}{invalid_note}"
            )
        if invalid_note and custom_names:
            logger.warning("in the search space, %s", invalid_note)
        self.space = {name: entry for name, entry in space.items() if name not in inactive_options}

    def _resolve_config(
        self, sampled_options: OptionValues
    ) -> tuple[RunConfig, dict[str, UnusedOptionError]]:
        """Returns the config with `sampled_options`, and those dropped from it as inactive."""
        defaults = self._defaults
        config = RunConfig.from_options(
            type(defaults.algorithm),
            defaults.env,
            {name: x for name, x in defaults.overrides.items() if name not in sampled_options},
            use_preset=True,
            spec=self._spec,
            env_defaults=defaults.env_defaults,
            inherited_options=defaults.inherited_options,
            sampled_options=sampled_options,
        )
        return config, {
            name: x for name, x in config.dropped_options.items() if name in sampled_options
        }

    def _find_inactive_options(self) -> tuple[dict[str, UnusedOptionError], list[UsageError]]:
        """Samples configs without training. Returns the always-inactive options, and any errors."""
        inactive_options, active_names, errors = dict[str, UnusedOptionError](), set(), []
        algorithm_class = type(self._defaults.algorithm)
        with _silence_optuna():
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
            for _ in range(VALIDATION_SAMPLES):
                sampled_options = decode_point(
                    self.space, study.ask(make_distributions(self.space)).params
                )
                try:
                    config, dropped_options = self._resolve_config(sampled_options)
                except UsageError as error:
                    errors.append(error)
                    continue
                inactive_options |= dropped_options
                # A default value is never rejected as inactive, so it is no evidence of use.
                values = config.run_options.to_dict() | config.algorithm.to_dict()
                active_names |= {
                    name
                    for name in sampled_options.keys() - dropped_options
                    if values[name] != getattr(algorithm_class, name, None)
                }
                if active_names >= self.space.keys():
                    break
        if len(errors) == VALIDATION_SAMPLES:
            raise UsageError(
                f"none of {VALIDATION_SAMPLES} samples from the search space is valid: {errors[0]}"
            )
        return {
            name: error for name, error in inactive_options.items() if name not in active_names
        }, errors

    def make_default_trial(self) -> Trial:
        """Returns trial 0, which uses the default options."""
        return Trial(0, {}, encode_point(self.space, self._defaults.to_record()))

    def _make_optuna_study(
        self,
        trials: Sequence[Trial],
        *,
        sampler: optuna.samplers.BaseSampler | None = None,
        pruner: optuna.pruners.BasePruner | None = None,
    ) -> optuna.Study:
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for trial in trials:
            # Optuna ignores failed trials and would resample the same region, so score them -inf.
            value = -math.inf if trial.state == "failed" else trial.score
            try:
                study.add_trial(
                    optuna.trial.create_trial(
                        state=TrialState.PRUNED if trial.state == "pruned" else TrialState.COMPLETE,
                        value=value,
                        params=trial.point or {},
                        distributions=make_distributions(self.space) if trial.point else {},
                        intermediate_values=dict(enumerate(trial.stages)),
                    )
                )
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"study.json is corrupt: the point of trial {trial.number} does not match the "
                    f"search space: {error}"
                ) from error
        return study

    def sample_trial(self, trials: Sequence[Trial]) -> Trial | None:
        """Returns a new trial with valid options, or None after `MAX_SAMPLES` attempts."""
        seed = int(
            np.random.SeedSequence([self._defaults.run_options.seed, len(trials)]).generate_state(
                1
            )[0]
        )
        previous_configs = [self._defaults.to_record() | trial.options for trial in trials]
        with _silence_optuna():
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            study = self._make_optuna_study(
                [trial for trial in trials if trial.point], sampler=sampler
            )
            for attempt in range(MAX_SAMPLES):
                if attempt == MAX_TPE_SAMPLES:
                    study.sampler = optuna.samplers.RandomSampler(seed)
                point = study.ask(make_distributions(self.space)).params
                sampled_options = decode_point(self.space, point)
                with contextlib.suppress(UsageError):
                    inactive_options = self._resolve_config(sampled_options)[1]
                    options = {
                        name: value
                        for name, value in sampled_options.items()
                        if name not in inactive_options
                    }
                    if self._defaults.to_record() | options not in previous_configs:
                        return Trial(len(trials), options, point)
        return None

    def should_prune(self, trial: Trial, previous_trials: Sequence[Trial]) -> bool:
        """Returns whether the best intermediate score of `trial` is below the median.

        The median is over the complete `previous_trials`, at the latest stage of `trial`.
        """
        with _silence_optuna():
            pruner = optuna.pruners.MedianPruner(n_startup_trials=TRIALS_BEFORE_PRUNING)
            optuna_trial = self._make_optuna_study(
                [
                    previous_trial
                    for previous_trial in previous_trials
                    if previous_trial.state != "failed"
                ],
                pruner=pruner,
            ).ask()
            for stage, score in enumerate(trial.stages):
                optuna_trial.report(score, stage)
            return optuna_trial.should_prune()
