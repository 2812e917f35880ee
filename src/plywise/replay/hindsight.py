"""Hindsight experience replay (Andrychowicz et al., 2017), with the `future` strategy.

It has two stages, because only the environment can compute rewards. `relabel_goals` is a replay
transform, and attaches a `GoalQuery` to the windows. `relabel_outcomes` applies its results.
"""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from plywise.core.devices import prevent_fusion
from plywise.core.goal_codec import ACHIEVED_GOAL, DESIRED_GOAL, GoalCodec
from plywise.core.goal_functions import GoalOutcomes, GoalQuery
from plywise.core.sharding import gather_rows
from plywise.replay.samplers import ReplayState
from plywise.replay.windows import Windows, WindowStarts


def relabel_goals(
    codec: GoalCodec,
    fraction: float,
    windows: Windows,
    replay: ReplayState,
    starts: WindowStarts,
    key: PRNGKeyArray,
) -> Windows:
    """Gives each window, with probability `fraction`, a goal that its episode achieves later.

    That goal is uniform over the stored observations after the window's first. It replaces the
    desired goal in every row, including the history, and the window ends where it is achieved.

    The query has one column per step, for the new goal. One more asks whether the original goal
    caused the window's termination.
    """
    storage, episodes, records = replay.storage, replay.episodes, windows.rows
    assert episodes and replay.reward_maxima
    _, last_age = storage.locate_slots(episodes.get_last_slots(storage.get_slots(*starts)))
    future_count = starts.age - last_age
    uniforms = prevent_fusion(jax.random.uniform(jax.random.fold_in(key, 1), (2, len(last_age))))
    goal_offset = jnp.minimum(1 + (uniforms[0] * future_count).astype(jnp.int32), future_count)
    goal_slots = storage.get_slots(starts.env_index, starts.age - goal_offset)
    goal_rows = gather_rows(storage.rows.observations, goal_slots)[:, None]
    is_relabelled = (uniforms[1] < fraction) & (windows.steps > 0)

    window_rows = records.observation[:, windows.same_episode.shape[1] :]
    max_steps = window_rows.shape[1] - 1
    steps = jnp.where(
        is_relabelled, jnp.minimum(windows.steps, goal_offset).clip(max=max_steps), windows.steps
    )
    terminal = windows.terminal & (steps == windows.steps)
    is_queried = is_relabelled[:, None] & (jnp.arange(max_steps)[None] < steps[:, None])
    last_rows = jnp.take_along_axis(window_rows, steps.clip(max=max_steps)[:, None, None], axis=1)
    new_goals = codec.read_goals(goal_rows, ACHIEVED_GOAL)
    achieved_goals = codec.read_goals(jnp.hstack([window_rows[:, 1:], last_rows]), ACHIEVED_GOAL)
    desired_goals = jnp.hstack(
        [new_goals.repeat(max_steps, axis=1), codec.read_goals(last_rows, DESIRED_GOAL)]
    )
    mask = jnp.hstack([is_queried, (is_relabelled & terminal)[:, None]])
    # Rows after a window's end are undefined, so the environment gets a valid goal instead.
    goal_pairs = jnp.where(
        mask[..., None, None], jnp.stack([achieved_goals, desired_goals], 2), new_goals[:, :, None]
    )
    observation = codec.replace_desired_goals(
        records.observation, goal_rows, is_relabelled[:, None, None]
    )
    terminal_threshold = jnp.full((len(steps), 1), replay.reward_maxima.compute_threshold())
    return windows._replace(
        rows=records._replace(observation=observation),
        steps=steps,
        terminal=terminal,
        goal_query=GoalQuery(goal_pairs, mask, terminal_threshold),
    )


def relabel_outcomes(windows: Windows, outcomes: GoalOutcomes[jax.Array]) -> Windows:
    """Returns `windows` with the rewards and terminations in `outcomes`, which answer its query.

    A stored termination is kept unless the original goal explains it.
    """
    assert windows.goal_query is not None
    records, is_queried = windows.rows, windows.goal_query.mask[:, :-1]
    step_rows = slice(None), slice(windows.same_episode.shape[1], -1)
    was_terminated = records.terminated[step_rows]
    terminated = outcomes.terminated[:, :-1] | (was_terminated & ~outcomes.terminated[:, -1:])
    terminated = jnp.where(is_queried, terminated, was_terminated)
    reward = jnp.where(is_queried, outcomes.reward[:, :-1], records.reward[step_rows])
    is_end = terminated & is_queried
    return windows._replace(
        rows=records._replace(
            reward=records.reward.at[step_rows].set(reward),
            terminated=records.terminated.at[step_rows].set(terminated),
        ),
        steps=jnp.where(is_end.any(1), is_end.argmax(1) + 1, windows.steps),
        terminal=jnp.where(is_queried[:, 0], is_end.any(1), windows.terminal),
        goal_query=None,
    )
