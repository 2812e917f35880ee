"""Runs a study: the search trials, then confirmation of the best trial on new seeds."""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors

from plywise.core.errors import RunError
from plywise.tools.reporting.statistics import Score
from plywise.tools.tuning.options import TuneOptions
from plywise.tools.tuning.study_store import StudyStore, Trial
from plywise.tools.tuning.trial_runner import EnvironmentChangedError, NoScoreError, TrialRunner

if TYPE_CHECKING:
    from plywise.tools.tuning.sampler import TrialSampler

MAX_CONSECUTIVE_FAILURES = 5
VERDICT_MESSAGES = {
    "better": "Trial {} outperformed the defaults on new seeds, with disjoint intervals.",
    "unclear": "Trial {} scored above the defaults on new seeds, but the difference may be noise.",
    "no better": "Trial {} won the search but not on new seeds, so these are the defaults.",
    "only": "Trial {} trained on new seeds, where the defaults failed.",
    "defaults": "No trial outperformed the defaults.",
    "unconfirmed": "Trial {} has the best search score, but is not confirmed on new seeds.",
}

logger = logging.getLogger("plywise")


@dataclasses.dataclass(frozen=True)
class TuneResult:
    path: Path
    config: Path
    """The path of best.toml, a configuration file for `train`."""
    options: dict[str, object]
    """The sampled options in `config`: the winner's, or none if the defaults scored as well."""
    trials: list[Trial]
    winner: Trial
    confirmation: dict[str, Score | None]
    """The scores of "winner" and "defaults" on new seeds, or None for one that failed."""
    verdict: str

    @property
    def verdict_message(self) -> str:
        return VERDICT_MESSAGES[self.verdict].format(self.winner.number)

    def to_json(self) -> dict[str, object]:
        return {
            "out": str(self.path),
            "config": str(self.config),
            "options": self.options,
            "trials": [dataclasses.asdict(trial) for trial in self.trials],
            "winner": self.winner.number,
            "confirmation": {
                name: score and score._asdict() for name, score in self.confirmation.items()
            },
            "verdict": self.verdict,
        }


def compute_verdict(winner: Trial, scores: dict[str, Score | None]) -> str:
    """Returns the key of `VERDICT_MESSAGES` for the confirmation `scores` of `winner`."""
    winner_score, default_score = scores.get("winner"), scores.get("defaults")
    if not winner.number:
        return "defaults"
    if not scores or not (winner_score or default_score):
        return "unconfirmed"
    if not winner_score or (default_score and winner_score.iqm <= default_score.iqm):
        return "no better"
    if not default_score:
        return "only"
    is_significant = (
        winner_score.low is not None
        and default_score.high is not None
        and winner_score.low > default_score.high
    )
    return "better" if is_significant else "unclear"


def _is_io_error(error: Exception) -> bool:
    """Returns whether `error` has an I/O cause, such as a full disk, unrelated to the trial."""
    return isinstance(error.__cause__, OSError | safetensors.SafetensorError)


class Tuner:
    def __init__(
        self,
        study: StudyStore,
        sampler: TrialSampler,
        runner: TrialRunner,
        tune_options: TuneOptions,
        fixed_options: dict[str, object],
        progress: bool,
    ):
        """`fixed_options` are written to best.toml together with the sampled options."""
        self._study, self._sampler, self._runner, self._options = (
            study,
            sampler,
            runner,
            tune_options,
        )
        self._fixed_options, self._progress = fixed_options, progress

    def _print_progress(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr, flush=True)

    def _run_trial(self, trial: Trial) -> None:
        """Runs or resumes `trial`, records its outcome and updates best.toml."""
        study = self._study
        options = " ".join(
            f"{name}={value}".replace(" ", "") for name, value in trial.options.items()
        )
        self._print_progress(f"trial {trial.number}: {options or 'the defaults'}")
        try:
            self._runner.run_trial(
                trial,
                study.get_trial_directory("trials", trial),
                study.save_record,
                lambda trial: self._sampler.should_prune(trial, study.trials[:-1]),
            )
        except EnvironmentChangedError:
            raise
        except Exception as error:
            # Trial 0 has only the user's options, so its errors are raised as usage errors.
            is_usage_error = not trial.number and not isinstance(error, RunError)
            if is_usage_error and (isinstance(error, NoScoreError) or not study.has_trained()):
                study.delete_study()
            if is_usage_error or _is_io_error(error):
                raise
            trial.state, trial.error = "failed", f"{type(error).__name__}: {error}"
            logger.warning("trial %d failed: %s", trial.number, trial.error)
        study.save_record()
        study.delete_checkpoints("trials", trial)
        if trial.state != "failed" and (best_trial := self._get_best_trial()):
            self._save_result(best_trial, {})
            outcome = "pruned at" if trial.state == "pruned" else "scored"
            self._print_progress(
                f"  {outcome} {trial.score:.5g}; trial {best_trial.number} is best with "
                f"{best_trial.score:.5g}, after {trial.number + 1} of {self._options.trials}"
            )

    def _get_best_trial(self) -> Trial | None:
        """Returns the best complete trial. Ties favour the earlier trial, and so the defaults."""
        complete_trials = (trial for trial in self._study.trials if trial.state == "complete")
        return max(complete_trials, key=lambda trial: trial.score or 0.0, default=None)

    def run_trials(self) -> Trial:
        """Runs the remaining trials, and returns the best one."""
        trials, failure_count = self._study.trials, 0
        trial_count = self._options.trials
        while (is_running := trials and trials[-1].state == "running") or len(trials) < trial_count:
            if not is_running:
                trial = (
                    self._sampler.sample_trial(trials)
                    if trials
                    else self._sampler.make_default_trial()
                )
                if trial is None:
                    logger.warning("the search space has no new combination left")
                    break
                trials.append(trial)
                self._study.save_record()
            self._run_trial(trials[-1])
            failure_count = failure_count + 1 if trials[-1].state == "failed" else 0
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise RunError(
                    f"{failure_count} consecutive trials failed, the last with {trials[-1].error}. "
                    "To resume, fix the cause and repeat the command"
                )
        if not (best_trial := self._get_best_trial()):
            raise RunError(f"every trial failed, the last with {trials[-1].error}")
        return best_trial

    def _compute_confirmation_score(self, trial: Trial) -> Score | None:
        """Retrains `trial` on seeds that the search did not use. Returns None if training fails."""
        tune_options, output_directory = (
            self._options,
            self._study.get_trial_directory("confirm", trial),
        )
        self._print_progress(
            f"retraining trial {trial.number} on {tune_options.confirm_seeds} new seeds"
        )
        score = None
        try:
            first_seed = self._runner.seed + tune_options.seeds
            score = Score.from_values(
                self._runner.train_and_score_runs(
                    trial, output_directory, first_seed, tune_options.confirm_seeds
                )
            )
        except RunError as error:
            if _is_io_error(error):
                raise
            logger.warning("trial %d failed on new seeds: %s", trial.number, error)
        else:
            self._study.delete_checkpoints("confirm", trial)
        return score

    def confirm_winner(self, winner: Trial) -> TuneResult:
        """Compares `winner` with the defaults on new seeds, which removes the selection bias."""
        compared_trials = {"winner": winner} if winner.number else {}
        compared_trials = (
            compared_trials | {"defaults": self._study.trials[0]}
            if self._options.confirm_seeds
            else {}
        )
        return self._save_result(
            winner,
            {
                name: self._compute_confirmation_score(trial)
                for name, trial in compared_trials.items()
            },
        )

    def _save_result(self, winner: Trial, scores: dict[str, Score | None]) -> TuneResult:
        study, verdict = self._study, compute_verdict(winner, scores)
        options, path = (
            {} if verdict == "no better" else winner.options,
            study.directory.display_path,
        )
        config_path = path / study.best_config_path.name
        result = TuneResult(path, config_path, options, study.trials, winner, scores, verdict)
        study.write_best_config(result.verdict_message, self._fixed_options | options)
        return result
