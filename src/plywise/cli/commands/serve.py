"""`plywise serve`."""

from collections.abc import Sequence

from plywise.cli.command import (
    CommandResult,
    make_parser,
    parse_policy_arguments,
)
from plywise.tools.serving.options import ServeOptions
from plywise.tools.signals import interrupt_on_termination


def run_serve_command(arguments: Sequence[str]) -> CommandResult:
    parser = make_parser(
        "serve", "It reloads the policy as the run trains, and serves until interrupted."
    )
    parser.add_argument("run", help="the run directory")
    options = parse_policy_arguments(parser, "server options", ServeOptions, arguments)

    from plywise.tools.serving import api

    with interrupt_on_termination():
        summary = api.serve(**options).summary
    template = "answered {requests:,} requests in {batches:,} batches, last with version {version}"
    return CommandResult(summary, template.format(**summary))
