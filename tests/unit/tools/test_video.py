"""`plywise watch`: recorded episodes, search visualisation and atomic output files."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image, ImageSequence
from policy_factories import make_untrained_run, read_directory_contents
from probe_envs import CounterEnv, DelayedRewardEnv, RandomWalkEnv
from probe_games import Nim

import plywise
from plywise.cli.main import main
from plywise.envs.registry import resolve_env
from plywise.evaluation.api import evaluate_run
from plywise.tools.video import env_renderers, search_renderers, writer
from plywise.tools.video.search_trace import TracingPolicy

SMALL_OPTIONS = {"hidden_sizes": [8]}


class RenderingEnv(CounterEnv):
    """Renders its step count as a grey level. Like a physical system, it cannot be copied."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}
    instances: ClassVar = []

    def __init__(self, **options):
        super().__init__(**options)
        self.instances.append(self)

    def __deepcopy__(self, memo):
        raise AssertionError("RenderingEnv must not be deep-copied")

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((20, 20, 3), 4 * int(self.count[0]) % 256, np.uint8)


@pytest.fixture(scope="module")
def rendering_run(tmp_path_factory):
    return make_untrained_run(
        tmp_path_factory.mktemp("rendering"), "ppo", RenderingEnv, **SMALL_OPTIONS
    )


def read_frame_steps(path):
    frames = ImageSequence.Iterator(Image.open(path))
    return [round(frame.convert("RGB").getpixel((200, 200))[0] / 4) for frame in frames]


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *x: calls.append(x) or function(*x))
    return calls


def test_non_simulator_runs_once_and_every_state_is_recorded_in_order(rendering_run):
    initial_contents = read_directory_contents(rendering_run)
    RenderingEnv.instances.clear()
    result = plywise.watch(rendering_run, "new/video.gif", env=RenderingEnv)
    assert read_frame_steps("new/video.gif") == [*range(9)]
    assert [(env.reset_count, env.total_step_count) for env in RenderingEnv.instances] == [(1, 8)]
    assert (result.returns, result.view, result.search) == ([8], "environment", False)
    durations = [x.info["duration"] for x in ImageSequence.Iterator(Image.open(result.out))]
    assert durations == [200] * 8 + [1600]
    assert (read_directory_contents(rendering_run), [*Path("new").iterdir()]) == (
        initial_contents,
        [result.out],
    )


def test_long_episode_is_subsampled_evenly_and_keeps_its_last_frame(rendering_run):
    result = plywise.watch(
        rendering_run, "a.gif", env=RenderingEnv, env_kwargs={"length": 45}, max_frames=8
    )
    assert (result.stride, read_frame_steps("a.gif")) == (8, [0, 8, 16, 24, 32, 40, 45])
    result = plywise.watch(rendering_run, "a.gif", env=RenderingEnv, max_steps=3, episodes=2)
    assert (result.cut, read_frame_steps("a.gif")) == (2, [0, 1, 2, 3] * 2)


def test_mp4_contains_the_same_frames_as_gif(rendering_run):
    av = pytest.importorskip("av")
    plywise.watch(rendering_run, "a.mp4", env=RenderingEnv, env_kwargs={"length": 3}, fps=2)
    with av.open("a.mp4") as video:
        grey_levels = [frame.to_ndarray(format="rgb24")[200, 200, 0] for frame in video.decode()]
    assert np.round(np.divide(grey_levels, 4)).tolist() == [0, 1, 2, 3, 3, 3]


@pytest.mark.slow
def test_rendering_falls_back_to_observations(rendering_run, caplog):
    class FailingRenderEnv(RenderingEnv):
        def render(self):
            raise OSError("no camera")

    assert plywise.watch(rendering_run, "a.gif", env=FailingRenderEnv).view == "observation"
    assert ["OSError: no camera" in record.message for record in caplog.records] == [True]
    nested_run = make_untrained_run("cue", "ppo", DelayedRewardEnv, **SMALL_OPTIONS)
    assert (
        plywise.watch(nested_run, "a.gif", env=DelayedRewardEnv).frames
        == Image.open("a.gif").n_frames
        == 3
    )


def test_failure_preserves_the_existing_file(rendering_run, monkeypatch):
    def raise_disk_full_error(self, path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    Path("a.gif").write_bytes(b"old")
    with pytest.raises(plywise.RunError, match="non-finite reward"):
        plywise.watch(
            rendering_run,
            "a.gif",
            env=RenderingEnv,
            env_kwargs={"fault": "reward", "fault_step": 3},
        )
    monkeypatch.setattr(writer.VideoWriter, "_write_gif", raise_disk_full_error)
    with pytest.raises(plywise.RunError, match="No space"):
        plywise.watch(rendering_run, "a.gif", env=RenderingEnv)
    assert read_directory_contents(Path()) == {Path("a.gif"): b"old"}


@pytest.mark.parametrize(
    ("output_path", "options", "message"),
    [
        ("a.png", {}, "must end in .gif or .mp4"),
        ("directory.gif", {}, "not a regular file"),
        ("file/a.gif", {}, "cannot write"),
        ("a.gif", {"env": None}, "custom code"),
        ("a.gif", {"env": RandomWalkEnv}, "observation_space"),
        ("a.gif", {"search": False}, "does not search"),
        ("a.gif", {"plan": True}, "plan has no effect"),
        ("a.gif", {"episodes": 400}, r"at least 2 \* episodes"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_written(
    rendering_run, output_path, options, message
):
    Path("directory.gif").mkdir()
    Path("file").touch()
    with pytest.raises(plywise.UsageError, match=message):
        plywise.watch(rendering_run, output_path, **{"env": RenderingEnv} | options)
    assert sorted(map(str, Path().iterdir())) == ["directory.gif", "file"]


def test_command_records_the_same_episodes_as_eval(capsys):
    run = make_untrained_run("cartpole", "ppo", "CartPole-v1", **SMALL_OPTIONS)
    assert main(["watch", "cartpole", "--out", "a.gif", "--episodes=2", "--seed=3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["returns"] == evaluate_run(run, episodes=2, seed=3).returns
    assert (result["view"], result["frames"]) == ("environment", sum(result["lengths"]) + 2)


@pytest.mark.slow
def test_rendered_tree_is_the_search_that_selected_each_move(monkeypatch):
    run = make_untrained_run("nim", "alphazero", Nim, simulations=64, **SMALL_OPTIONS)
    render_calls = record_calls(monkeypatch, search_renderers, "render_tree")
    result = plywise.watch(run, "a.gif", env=Nim, episodes=2, opponent="perfect")
    # From five stones, the only winning line removes two and then the remainder.
    assert (result.returns, result.lengths[0]) == ([1, -1], 3)
    (first_tree, *_), (last_tree, *_) = render_calls[:2]
    assert (first_tree.root_actions[0].action, len(first_tree.principal_actions)) == (1, 3)
    assert sum(candidate.visits for candidate in first_tree.root_actions) == 64
    assert sum(candidate.prior for candidate in first_tree.root_actions) == pytest.approx(1)
    assert (last_tree.root_actions[0].value, len(last_tree.principal_actions)) == (
        pytest.approx(1),
        1,
    )


@pytest.mark.slow
def test_muzero_trace_has_one_node_per_visit_and_does_not_change_the_action():
    options = {
        "simulations": 12,
        "samples": 4,
        "latent_size": 4,
        "adaptive_horizon": False,
    } | SMALL_OPTIONS
    policy = plywise.load(make_untrained_run("run", "muzero", "Pendulum-v1", **options))
    tracing_policy, observation = TracingPolicy(policy), np.float32([0.6, 0.8, -1])
    assert tracing_policy.act(observation) == pytest.approx(policy.act(observation), abs=1e-6)
    tree, subtree_sizes = tracing_policy.get_last_trace(), np.ones(13, int)
    for node in range(12, 0, -1):
        subtree_sizes[tree.parents[node]] += subtree_sizes[node]
    branch_sizes = [subtree_sizes[node] for node in range(1, 13) if tree.parents[node] == 0]
    assert sorted(branch_sizes) == sorted(
        candidate.visits for candidate in tree.root_actions if candidate.visits
    )
    assert 2 * tree.principal_actions[0] == pytest.approx(policy.act(observation), abs=1e-6)


@pytest.mark.slow
def test_pets_renders_the_plan_whose_first_action_it_takes(monkeypatch):
    options = {"planner": "shooting", "horizon": 3, "candidates": 5, "members": 2}
    options |= {"model_hidden_sizes": [4], "reward_hidden_sizes": [4]}
    run = make_untrained_run("run", "pets", "Pendulum-v1", **options)
    render_calls, sync_calls = (
        record_calls(monkeypatch, search_renderers, "render_plan"),
        record_calls(monkeypatch, env_renderers.Renderer, "sync_state"),
    )
    plywise.watch(run, "a.gif", max_steps=2, view="observation")
    assert len(render_calls) == 2
    for (plan, _), (_, _, action) in zip(render_calls, sync_calls[1:], strict=True):
        assert plan.actions[0] == action
        assert (plan.actions == plan.candidates[0]).all()
        assert plan.returns[0] == plan.returns.max() > plan.returns[-1]


def test_rendering_does_not_affect_a_planner_that_clones_the_environment(monkeypatch):
    run = make_untrained_run("run", "pi-iw", "CartPole-v1", simulations=6, **SMALL_OPTIONS)
    render_calls = record_calls(monkeypatch, search_renderers, "render_tree")
    result = plywise.watch(run, "a.gif", max_steps=25)
    assert result.lengths == evaluate_run(run, episodes=1, plan=True, max_steps=25).lengths
    assert (result.view, len(render_calls)) == ("environment", *result.lengths)
    for tree, *_ in render_calls:
        assert sum(candidate.visits for candidate in tree.root_actions) == len(tree.parents) - 1 > 0
        assert tree.principal_actions[0] == tree.root_actions[0].action


def test_atari_colour_renderer_stays_synchronised_with_the_policy_environment():
    pytest.importorskip("ale_py")
    make_env = resolve_env("ALE/Breakout-v5").factory
    envs = [
        env_renderers.AtariEnvironment(make_env(**x), {}, ["lives"])
        for x in ({}, env_renderers.FULL_SCREEN_KWARGS)
    ]
    trajectories = []
    for env in envs:
        env.reset([5])
        actions = np.random.default_rng(0).integers(4, size=120)
        steps = [env.step(action[None]) for action in actions]
        trajectories.append([(*step.rewards[0], *step.info[0]) for step in steps])
    assert trajectories[0] == trajectories[1]
    assert len({*trajectories[0]}) > 2
    assert envs[1].get_raw_observation()[-1].shape == (210, 160, 3)
