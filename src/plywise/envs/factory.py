"""Creates instances of an environment from its name or its factory function."""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

from plywise.core.environment import (
    BatchedEnvironment,
    CompiledEnvironment,
    Environment,
    HostEnvironment,
    Simulator,
    VectorEnv,
)
from plywise.core.errors import PlywiseError, RunError, Stopped, UsageError
from plywise.core.types import OptionValues
from plywise.envs.adapters import dispatch
from plywise.envs.adapters.atari_env import AtariEnvironment
from plywise.envs.adapters.gymnasium_env import GymnasiumEnvironment, TimedAdapter
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment
from plywise.envs.adapters.gymnasium_vector_inspection import is_vector_env
from plywise.envs.adapters.pettingzoo_aec import AecEnvironment
from plywise.envs.adapters.privileged_keys import add_privileged_keys
from plywise.envs.arguments import copy_containers, find_num_envs_parameter
from plywise.envs.batched_provider import BatchedEnvProvider
from plywise.envs.games.game import Game
from plywise.envs.goal_methods import GoalMethods, find_goal_methods
from plywise.envs.guards.batched import instrument_batched_adapter
from plywise.envs.guards.call_guard import describe_exit, is_main_thread
from plywise.envs.guards.global_rng import get_global_states, preserve_cached_gaussian
from plywise.envs.guards.instrumentation import Instrumentation
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.registry import (
    PLANNING_FRAMESKIP,
    EnvSource,
    get_env_name,
    get_import_directory,
    resolve_env,
)
from plywise.envs.simulators.simulator_env import SimulatorEnv
from plywise.envs.workers.pool import WorkerPool
from plywise.envs.workers.serialisation import serialise_factory
from plywise.envs.workers.vector_env import WorkerVectorEnv
from plywise.envs.workers.worker_count import estimate_process_count

# Worker processes import this module, so it must not import JAX, which is slow.
if TYPE_CHECKING:
    from plywise.envs.simulators.search_bridge import SearchBridge

DETERMINISM_CHECK_EPISODES = 64

logger = logging.getLogger("plywise")


class EnvFactory(contextlib.ExitStack):
    """Creates instances of one environment on demand, and closes them all on exit."""

    def __init__(
        self,
        source: EnvSource,
        kwargs: OptionValues,
        *,
        simulator: bool = False,
        info_keys: Sequence[str] = (),
        workers: int | Literal["auto"] = 0,
        restorable: bool = False,
        step_timeout: float | None = None,
        check_precision: bool = True,
        isolate_rng: bool = True,
        num_envs: int | None = None,
        default_num_envs: int = 1,
    ):
        """Resolves `source`, and creates the first instance.

        `restorable` selects the cloneable form of an Atari id, which a planner needs.
        `check_precision` rejects observations whose variation float32 loses. `isolate_rng` seeds
        the process-wide random generators for each episode, during the environment's calls.
        A factory with a parameter `num_envs` first gets `num_envs`, or else its own default, or
        else `default_num_envs`.
        """
        super().__init__()
        self.name, self._kwargs, self.info_keys = get_env_name(source), kwargs, info_keys
        self.make_factory = functools.partial(
            EnvFactory,
            source,
            kwargs,
            simulator=simulator,
            info_keys=info_keys,
            restorable=restorable,
            step_timeout=step_timeout,
            check_precision=check_precision,
            isolate_rng=isolate_rng,
        )
        """Creates an equivalent `EnvFactory`, for use in another process."""
        self._restorable = restorable
        self._may_choose_workers = workers == "auto"
        self.workers = 0 if workers == "auto" else workers
        """The number of worker processes for new instances. With 0 they run in this process."""
        self.has_local_instances = False
        """Whether this process also steps as many instances as each worker."""
        self._worker_pool: WorkerPool | None = None
        self._unwrapped_envs: list[object] = []
        self._latest_raw_env: object = None
        if directory := get_import_directory(source):
            sys.path.insert(0, str(directory))
            self.callback(sys.path.remove, str(directory))
        self.instrumentation = Instrumentation(
            step_timeout, check_precision=check_precision, isolate_rng=isolate_rng
        )
        self._guard, self._has_watchdog = self.instrumentation.guard, False
        # Entered before the instances, so that it also guards their `close`.
        self._watchdog = self.enter_context(contextlib.ExitStack())
        self._local_stack = self.enter_context(contextlib.ExitStack())
        try:
            with self._add_error_context():
                self._make_env, is_known_simulator, is_atari = resolve_env(
                    source, restorable=restorable
                )
            self.is_simulator = simulator or is_known_simulator or restorable
            self._is_user_code = not is_known_simulator
            self.first_env, self.batched_envs = self._open_source(
                source, num_envs, default_num_envs, is_atari=is_atari
            )
            """`batched_envs` is None unless the source is a vector environment."""
            self.is_simulator |= isinstance(self.first_env, CompiledEnvironment)
            if self.workers and not isinstance(self.first_env, TimedAdapter):
                reason = "is turn-based" if self.first_env.spec.players > 1 else "runs natively"
                raise UsageError(f"workers has no effect on {self.name}, which {reason}")
            if step_timeout is not None:
                self._enable_step_timeout()
            self._detect_game_properties()
        except BaseException:
            self.close()
            raise
        self.spec = self.first_env.spec
        self._unused_envs = [self.first_env]
        self.atari_descriptions: dict[str, str] = {}
        """Describes the settings that planning changed in an Atari id, keyed by that id."""
        if is_atari and restorable:
            frameskip = kwargs.get("frameskip", PLANNING_FRAMESKIP)
            # Stored in a run's record, so the wording is fixed.
            self.atari_descriptions[self.name] = (
                f"a game without sticky actions, at {frameskip} frames a step"
            )

    def _open_source(
        self, source: EnvSource, num_envs: int | None, default_num_envs: int, *, is_atari: bool
    ) -> tuple[Environment, BatchedEnvProvider | None]:
        """Returns the first instance, and if that is a vector environment, their provider."""
        self._is_shared = is_vector_env(source)
        if self._is_shared and self._kwargs:
            raise UsageError(
                f"env_kwargs and eval_env_kwargs have no effect on {self.name}, which is already "
                f"constructed; pass its factory instead. Got {self._kwargs!r:.200}"
            )
        can_set_size = "num_envs" not in self._kwargs
        parameter = find_num_envs_parameter(self._make_env) if can_set_size else None
        is_required = parameter is not None and parameter.default is parameter.empty
        size = (num_envs or (default_num_envs if is_required else None)) if parameter else None
        first_env = self._open_first_env(size)
        if not isinstance(first_env, BatchedEnvironment):
            if size is not None:
                # The parameter has another meaning in the factory of a single instance.
                self._close_local_envs()
                first_env = self._open_first_env(None)
            return first_env, None
        is_atari_id = is_atari and isinstance(first_env, AtariEnvironment)
        provider = BatchedEnvProvider(
            self.name,
            first_env,
            self._open_env,  # type: ignore[arg-type]
            self._close_local_envs,
            is_resizable=can_set_size and (is_atari_id or parameter is not None),
            is_shared=self._is_shared,
            requested_size=size,
        )
        # The provider forms a reference cycle, which would keep the environment in memory.
        self.callback(setattr, self, "batched_envs", None)
        return first_env, provider

    def _close_local_envs(self) -> None:
        self._local_stack.close()
        self._unwrapped_envs.clear()

    def _open_first_env(self, num_envs: int | None) -> Environment:
        if not self._is_user_code:
            return self._open_env(num_envs)
        self.enter_context(preserve_cached_gaussian())
        states = get_global_states()
        first_env = self._open_env(num_envs)
        for module, state in get_global_states().items():
            if state != states[module]:
                self.instrumentation.warn_once(
                    "construction",
                    f"{self.name} uses {module} while it constructs the environment, which seed "
                    "does not control, so the run is repeatable only if your code seeds it; draw "
                    "from self.np_random in reset instead",
                )
        return first_env

    def _enable_step_timeout(self) -> None:
        if isinstance(self.first_env, CompiledEnvironment):
            raise UsageError(f"step_timeout has no effect on {self.name}, which is compiled")
        if not (self.workers or is_main_thread()):
            raise UsageError(
                "step_timeout can interrupt an environment only on the main thread or in a worker "
                "process; set workers to 1 or more"
            )
        self._start_watchdog()

    def _start_watchdog(self) -> None:
        if is_main_thread() and not self._has_watchdog:
            self._watchdog.enter_context(self._guard.run_watchdog())
            self._has_watchdog = True

    def watch_stop_request(self, is_stop_requested: Callable[[], bool]) -> None:
        """Makes a call raise `Stopped` if it runs a grace period past `is_stop_requested()`."""
        self._guard.is_stop_requested = is_stop_requested
        if not isinstance(self.first_env, CompiledEnvironment):
            self._start_watchdog()

    def _detect_game_properties(self) -> None:
        game = getattr(self.first_env, "game", None)
        # In MinAtar games, as in any other single-agent task, stochasticity is only noise.
        is_single_player_game = (
            game is not None and game.num_players == 1 and "minatar" not in game.id
        )
        if self.first_env.spec.players == 2 or is_single_player_game:
            from plywise.envs.games.property_detection import detect_game_properties

            self.first_env.spec = detect_game_properties(self.first_env)

    def __enter__(self) -> Self:
        return self

    def make_local_envs(self, num_envs: int) -> list[HostEnvironment]:
        """Returns `num_envs` unused instances in this process."""
        envs = [
            self._unused_envs.pop() if self._unused_envs else self._open_env()
            for _ in range(num_envs)
        ]
        return [env for env in envs if isinstance(env, HostEnvironment)]

    def _make_worker_vector_env(self, num_envs: int) -> WorkerVectorEnv:
        if not self._worker_pool:
            serialised_factory = serialise_factory(self.make_factory)
            # An instance may hold an exclusive resource, such as a port.
            self._local_stack.close()
            self._unused_envs.clear()
            self._worker_pool = WorkerPool(self.instrumentation)
            self.callback(self._worker_pool.close)
            self._worker_pool.start_workers(min(self.workers, num_envs), serialised_factory)
        make_local_envs = self.make_local_envs if self.has_local_instances else None
        return WorkerVectorEnv(
            self._worker_pool, self.spec, len(self.info_keys), num_envs, make_local_envs
        )

    def make_simulator(self, batch_size: int) -> Simulator:
        """Returns a simulator for at most `batch_size` steps per call, checked for determinism."""
        from plywise.envs.simulators import implementations

        if self.batched_envs:
            fix = "pass a factory of single environments"
            if isinstance(self.first_env, AtariEnvironment):
                fix = "specify the game by its id, such as ALE/Pong-v5"
            raise UsageError(
                f"the environment cannot be restored, because {self.name} is a vector environment, "
                f"whose instances cannot be cloned or stepped separately; {fix}"
            )
        if self.workers:
            raise UsageError("workers has no effect on a planner, whose trees share one simulator")
        simulator: implementations.JaxSimulator | implementations.GymnasiumSimulator
        if isinstance(self.first_env, CompiledEnvironment):
            simulator = implementations.JaxSimulator(self.first_env, batch_size)
        else:
            match self.make_local_envs(1)[0]:
                case SimulatorEnv(rules=game_simulator):
                    return game_simulator
                case AecEnvironment() as aec_env:
                    simulator = implementations.AecSimulator(aec_env)
                case GymnasiumEnvironment() as env:
                    simulator = implementations.GymnasiumSimulator(env)
                    if env.precision_monitor:
                        env.precision_monitor.is_sequential = False
                case _:
                    raise UsageError(
                        f"{self.name} cannot be restored, because its agents move simultaneously"
                    )
        simulator.check_determinism(self.name)
        return simulator

    @functools.cached_property
    def search_bridge(self) -> "SearchBridge":
        """The bridge through which a compiled search steps the simulator."""
        from plywise.envs.simulators import search_bridge

        if not isinstance(self.first_env, CompiledEnvironment):
            if self._guard.step_timeout is not None:
                raise UsageError(
                    "step_timeout cannot interrupt the search of alphazero or of the opponent "
                    "rollouts, which steps the environment on XLA's threads; omit it, or for "
                    "another algorithm set eval_rollouts to 0"
                )
            return search_bridge.HostSearchBridge(self.make_simulator(1))
        # This rejects stochasticity, which matters only to an agent that learns from the search.
        if self._restorable:
            self.make_simulator(DETERMINISM_CHECK_EPISODES)
        return search_bridge.JaxSearchBridge(self.first_env)

    def make_vector_env(self, num_envs: int, *, searchable: bool = False) -> VectorEnv:
        """Returns `num_envs` instances. If `searchable`, `search_bridge` can step their states."""
        if isinstance(self.first_env, CompiledEnvironment):
            from plywise.envs.jax_vector_env import JaxVectorEnv

            return JaxVectorEnv(self.first_env)
        if self.workers and not searchable:
            return self._make_worker_vector_env(num_envs)
        if self.batched_envs and not searchable:
            return self.batched_envs.make_episode_env(num_envs)
        if not searchable:
            return HostVectorEnv(self.make_local_envs(num_envs))
        simulator, time_limit = self.search_bridge.simulator, self.first_env.time_limit  # type: ignore[union-attr]
        return HostVectorEnv([SimulatorEnv(simulator, time_limit) for _ in range(num_envs)])

    def make_training_env(self, num_envs: int, *, searchable: bool = False) -> VectorEnv:
        """Like `make_vector_env`, but returns a vector environment's own `BatchedEnvironment`."""
        if self.batched_envs and not searchable:
            return self.batched_envs.make_training_env(num_envs)
        return self.make_vector_env(num_envs, searchable=searchable)

    @property
    def unwrapped_env(self) -> object:
        """The first instance without its wrappers, for Gymnasium and PettingZoo; else None."""
        return getattr(getattr(self.first_env, "env", None), "unwrapped", None)

    @functools.cached_property
    def goal_methods(self) -> GoalMethods:
        """The `compute_reward` and `compute_terminated` of one instance, where it has them."""
        with self._add_error_context():
            return find_goal_methods(self._latest_raw_env)

    def get_step_limit(self, default: int) -> int:
        """Returns the number of steps after which an evaluation truncates an episode."""
        time_limit = self.first_env.time_limit
        if isinstance(self.first_env, GymnasiumEnvironment | GymnasiumVectorEnvironment):
            # The environment truncates itself, and an outer wrapper may add steps per inner step.
            return max(time_limit or 0, default)
        return time_limit or default

    def choose_workers(self, vector_env: VectorEnv) -> bool:
        """Resolves `workers="auto"`, and returns whether to recreate `vector_env` in workers.

        Call it after each instance's first step. Only the first call has an effect.
        """
        if not (self._may_choose_workers and isinstance(vector_env, HostVectorEnv)):
            return False
        self._may_choose_workers, envs = False, vector_env.envs
        step_costs = [getattr(env, "first_step_cost", None) or (0.0, 0.0) for env in envs]
        # The minimum, because the first instance's step may include warm-up time.
        wall_seconds, cpu_seconds = min(step_costs)
        if not (process_count := estimate_process_count(wall_seconds, cpu_seconds, len(envs))):
            return False
        # A custom factory may assign each instance a port or task, which works only in one process.
        if not self.is_simulator:
            logger.warning(
                "a step takes %.2f ms; with --workers %d the environment instances would step in "
                "parallel, if they can be created in separate processes",
                1e3 * wall_seconds,
                process_count,
            )
            return False
        try:
            serialise_factory(self.make_factory)
        except UsageError:
            return False
        self.workers, self.has_local_instances = process_count - 1, True
        return True

    @contextlib.contextmanager
    def _add_error_context(self) -> Iterator[None]:
        """Converts an exception during creation to a `PlywiseError` that names the environment."""
        try:
            yield
        except PlywiseError:
            raise
        except SystemExit as error:
            raise RunError(
                f"could not create the environment {self.name}: it {describe_exit(error)}"
            ) from error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            kwargs_text = f" with env_kwargs {self._kwargs!r:.500}" if self._kwargs else ""
            raise UsageError(
                f"could not create the environment {self.name}{kwargs_text}: "
                f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            ) from error

    def _open_env(self, num_envs: int | None = None) -> Environment:
        size_kwargs = {} if num_envs is None else {"num_envs": num_envs}
        with self._add_error_context():
            raw_env = self._make_env(**copy_containers(self._kwargs), **size_kwargs)
            self.is_simulator |= isinstance(raw_env, Game)
            self._latest_raw_env = raw_env
            if dispatch.is_stateful(raw_env) and not self._is_shared:
                unwrapped_env = getattr(raw_env, "unwrapped", raw_env)
                if any(unwrapped_env is opened_env for opened_env in self._unwrapped_envs):
                    fix = "use a single instance with num_envs 1 and eval_episodes 0"
                    raise UsageError(
                        f"{self.name} returned the same environment instance twice; create a new "
                        "one on each call, or "
                        + ("pass the vector environment itself" if is_vector_env(raw_env) else fix)
                    )
                self._unwrapped_envs.append(unwrapped_env)
                self._local_stack.callback(self._close_instance, raw_env)
            adapter = dispatch.make_adapter(
                raw_env, self.name, self._kwargs, self.info_keys, simulator=self.is_simulator
            )
            adapter.spec = add_privileged_keys(adapter.spec, raw_env)
        if isinstance(adapter, BatchedEnvironment):
            self._local_stack.enter_context(
                instrument_batched_adapter(
                    self.instrumentation, adapter, is_user_code=self._is_user_code
                )
            )
        elif not isinstance(adapter, CompiledEnvironment):
            self._local_stack.enter_context(
                self.instrumentation.instrument_adapter(adapter, is_user_code=self._is_user_code)
            )
        return adapter

    def _close_instance(self, instance: dispatch.StatefulEnv) -> None:
        """Closes `instance`. An exit or hang only warns, which keeps the run's result or error."""
        try:
            self._guard.wrap_function(getattr(instance, "close", lambda: None), "close")()
        except (RunError, Stopped) as error:
            self.instrumentation.warn_once("close", str(error) or "the environment did not close")
