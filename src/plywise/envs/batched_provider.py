"""Supplies training and evaluation with the vector environments of one source."""

from collections.abc import Callable

from plywise.core.environment import BatchedEnvironment
from plywise.core.errors import UsageError
from plywise.envs.adapters.atari_env import AtariEnvironment
from plywise.envs.instance_subset import InstanceSubset


class BatchedEnvProvider:
    """Decides whether a request reuses the first vector environment, or opens another."""

    def __init__(
        self,
        name: str,
        first_env: BatchedEnvironment,
        open_env: Callable[[int | None], BatchedEnvironment],
        close_envs: Callable[[], None],
        *,
        is_resizable: bool,
        is_shared: bool,
        requested_size: int | None,
    ):
        """`open_env` takes a size if `is_resizable`; `first_env` was opened with `requested_size`.

        `is_shared` means that the caller passed an instance, so that no second one can be opened.
        """
        self._name, self._open_env, self._close_envs = name, open_env, close_envs
        self._first_env, self._is_first_env_used = first_env, False
        self._is_resizable, self.is_shared = is_resizable, is_shared
        is_single_game = isinstance(first_env, AtariEnvironment) and first_env.num_envs == 1
        self._opens_single_games = is_single_game and not is_shared
        """Whether a batch can be assembled from Atari vector environments of one game each."""
        is_fixed = not (is_resizable or self._opens_single_games)
        self.fixed_size = first_env.num_envs if is_fixed else None
        """The number of instances, unless the caller can choose it."""
        has_own_size = requested_size is None and not self._opens_single_games
        self.default_size = first_env.num_envs if has_own_size else None
        """The number of instances that the source has unless another is requested, if any."""
        if requested_size not in (None, first_env.num_envs):
            raise self._make_size_error(first_env, requested_size)

    def _make_size_error(self, env: BatchedEnvironment, size: int | None) -> UsageError:
        return UsageError(
            f"{self._name} returned a vector environment of {env.num_envs} instances, but "
            f"num_envs is {size}"
        )

    def require_size(self, num_envs: int) -> None:
        """Raises `UsageError` unless the source can supply exactly `num_envs` instances."""
        if self.fixed_size not in (None, num_envs):
            raise UsageError(
                f"num_envs is {num_envs}, but {self._name} is a vector environment of "
                f"{self.fixed_size} instances; make them equal, omit num_envs in a new run, or "
                "pass a factory with a parameter named num_envs and omit that from env_kwargs"
            )

    def make_training_env(self, num_envs: int) -> BatchedEnvironment:
        """Returns a vector environment of exactly `num_envs` instances."""
        self.require_size(num_envs)
        if self._opens_single_games and not self._is_resizable:
            return self._assemble_games(num_envs)
        return self._take_env(num_envs, is_minimum=False)

    def make_episode_env(self, num_envs: int) -> InstanceSubset:
        """Returns `num_envs` instances that start their episodes together, as in evaluation."""
        # Separate emulators can pause at the end of their games, unlike those of one vector.
        if self._opens_single_games:
            return InstanceSubset(self._assemble_games(num_envs), num_envs)
        return InstanceSubset(self._take_env(num_envs, is_minimum=True), num_envs)

    def _assemble_games(self, game_count: int) -> BatchedEnvironment:
        env, *other_envs = (self._take_env(1, is_minimum=False) for _ in range(game_count))
        assert isinstance(env, AtariEnvironment)
        env.append_games(other_envs)  # type: ignore[arg-type]
        return env

    def _take_env(self, size: int, *, is_minimum: bool) -> BatchedEnvironment:
        def has_valid_size(env: BatchedEnvironment) -> bool:
            return env.num_envs >= size if is_minimum else env.num_envs == size

        if self.is_shared or not self._is_first_env_used:
            self._is_first_env_used = True
            if has_valid_size(self._first_env):
                return self._first_env
            # An instance may hold an exclusive resource, such as a port or a GPU context.
            self._close_envs()
        if not has_valid_size(env := self._open_env(size if self._is_resizable else None)):
            raise self._make_size_error(env, size)
        return env
