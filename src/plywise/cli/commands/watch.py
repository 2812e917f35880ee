"""`plywise watch`."""

import dataclasses
import statistics
from collections.abc import Sequence

import plywise
from plywise.cli.command import (
    CommandResult,
    add_policy_arguments,
    make_parser,
    parse_policy_arguments,
)
from plywise.tools.video.options import WatchOptions


def run_watch_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser(
        "watch", "It runs the same episodes as `plywise eval`, and needs no display."
    )
    add_policy_arguments(parser, opponent=True)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="the output file: .gif, or .mp4 with the video extra",
    )
    options = parse_policy_arguments(parser, "video options", WatchOptions, arguments)
    video = plywise.watch(progress=True, **options)

    episode_count, mean_return = len(video.returns), statistics.fmean(video.returns)
    episodes_text = (
        f"{episode_count} episodes with mean return"
        if episode_count > 1
        else "one episode with return"
    )
    text = (
        f"{video.out}: {episodes_text} {mean_return:.5g}, with the policy from step "
        f"{video.policy_steps:,}"
    )
    text += f"; {video.frames:,} frames, {video.out.stat().st_size / 1e6:.2g} MB"
    if video.stride > 1:
        text += f"\nthe video shows one step in {video.stride}; --max-frames sets the limit"
    if video.cut:
        text += (
            f"\n{video.cut} of {episode_count} episodes were truncated; --max-steps sets the limit"
        )
    if video.view != options.get("view", "environment"):
        text += "\nthe environment renders no image, so the video shows the observations"
    return CommandResult(dataclasses.asdict(video) | {"out": str(video.out)}, text)
