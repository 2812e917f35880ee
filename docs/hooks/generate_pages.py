"""MkDocs hooks that generate the home page, the changelog and the reference at build time."""

import dataclasses
import html
import importlib
import inspect
import json
import pkgutil
import re
import types
import typing
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from plywise.agents import registry
from plywise.config.run_options import RunOptions
from plywise.core.options import UNSET, Options, get_union_members, to_flag
from plywise.tools.tuning.search_space import load_default_space

REPOSITORY_ROOT = Path(__file__).parents[2]
INDEX_MARKER = "<!-- generated index -->"
API_MODULES = ("plywise", "plywise.extend", "plywise.search", "plywise.information")
API_NOTE = "Class members that the other pages of this manual do not describe are internal."
COMMAND_OPTIONS = {
    "eval": "plywise.evaluation.results:EvaluationOptions",
    "report": "plywise.tools.reporting.options:ReportOptions",
    "watch": "plywise.tools.video.options:WatchOptions",
    "record": "plywise.tools.recording.options:RecordOptions",
    "play": "plywise.tools.interactive.options:PlayOptions",
    "check": "plywise.tools.validation.options:CheckOptions",
    "tune": "plywise.tools.tuning.options:TuneOptions",
    "export": "plywise.exporters.options:ExportOptions",
    "serve": "plywise.tools.serving.options:ServeOptions",
}
ESTIMATOR_OPTIONS = {
    "Model": "plywise.agents.model_based.options:ModelOptions",
    "mutual_information": "plywise.estimators.mutual_information:InformationOptions",
}
LIMIT_OPERATORS = {"low": "≥", "above": ">", "high": "≤"}
TYPE_NAMES = {bool: "boolean", int: "integer", str: "string", dict: "mapping", Callable: "function"}
# The theme's script has fallbacks that load from a CDN. This policy makes browsers block them.
CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' data: file:"


def format_value(value: Any) -> str:
    """Returns `value` as it is written after a flag."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return " ".join(map(format_value, value)) or UNSET
    return UNSET if value is None else str(value)


def format_limit(limit: float) -> str:
    if limit in (2**31 - 1, 2**63 - 1):
        return f"2<sup>{int(limit).bit_length()}</sup>&nbsp;-&nbsp;1"
    return f"{limit:,}"


def format_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if len(members := get_union_members(annotation)) > 1:
        return " or ".join(map(format_type, members))
    if annotation is types.NoneType:
        return f"`{UNSET}`"
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"list of {format_type(arguments[0])}s"
    return TYPE_NAMES.get(origin or annotation) or annotation.__name__


def escape_cell(text: str) -> str:
    """Escapes HTML and Markdown table syntax in `text`, outside its code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"([|*\[])", r"\\\1", html.escape(part, False)) for part in parts[::2]]
    return "".join(parts)


def render_option_table(
    options_class: type[Options], *, overrides: dict[str, Any] | None = None, flags: bool = True
) -> str:
    """Returns one row per field of `options_class`, or only per overridden default."""
    lines = ["| Option | Type and limits | Default | Description |", "| --- | --- | --- | --- |"]
    for field in dataclasses.fields(options_class):
        if overrides is None:
            has_factory = field.default_factory is not dataclasses.MISSING
            default = field.default_factory() if has_factory else field.default
        elif field.name in overrides:
            default = overrides[field.name]
        else:
            continue
        name = f"`{field.name}`" + (f"<br>`{to_flag(field.name)}`" if flags else "")
        limits = [
            f"{LIMIT_OPERATORS[key]}&nbsp;{format_limit(limit)}"
            for key, limit in field.metadata["limits"].items()
        ]
        constraints = ", ".join([format_type(field.type), *limits])
        description = escape_cell(field.metadata["help"])
        lines.append(f"| {name} | {constraints} | `{format_value(default)}` | {description} |")
    return "\n".join(lines)


def render_search_space(algorithm: str) -> str:
    space = load_default_space(algorithm)
    rows = [f"| `{name}` | `{json.dumps(values)}` |" for name, values in space.items()]
    return "\n".join(["| Option | Range or choices |", "| --- | --- |", *rows])


def render_algorithm_page(name: str) -> str:
    options_class = registry.resolve_algorithm_class(name)
    sections = [
        f"# {name}",
        inspect.getdoc(options_class),
        f"`plywise train {name} ENV`, or `plywise.{options_class.__name__}(...)` in Python.",
        "## Hyperparameters",
        render_option_table(options_class),
    ]
    if options_class.run_defaults:
        sections += [
            "## Run defaults",
            "These override the defaults of the [run options](../run-options.md).",
            render_option_table(RunOptions, overrides=options_class.run_defaults),
        ]
    if registry.load_presets(name):
        preset_file = resources.files("plywise.agents") / "presets" / f"{name}.toml"
        sections += ["## Presets", f"```toml\n{preset_file.read_text('utf-8')}```"]
    sections += ["## Default search space", render_search_space(name)]
    return "\n\n".join(sections)


def render_run_page() -> str:
    introduction = (
        "These apply to `plywise train` with every algorithm. "
        "[Configuration](../usage.md#configuration) also describes `out` and `seeds`."
    )
    return "\n\n".join(["# Run options", introduction, render_option_table(RunOptions)])


def render_tool_page() -> str:
    sections = [
        "# Tool options",
        "`plywise COMMAND --help` also lists each command's arguments, such as the run directory.",
    ]
    for command, path in COMMAND_OPTIONS.items():
        sections += [f"## plywise {command}", render_option_table(pkgutil.resolve_name(path))]
    for name, path in ESTIMATOR_OPTIONS.items():
        table = render_option_table(pkgutil.resolve_name(path), flags=False)
        sections += [f"## plywise.{name}", table]
    return "\n\n".join(sections)


def render_api_page(module_name: str) -> str:
    """Returns a mkdocstrings directive for each name in the module's `__all__`."""
    module = importlib.import_module(module_name)
    algorithms = {registry.resolve_algorithm_class(name): name for name in registry.ALGORITHMS}
    sections, algorithm_links = [f"# {module_name}", inspect.getdoc(module), API_NOTE], []
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
        if algorithm := algorithms.get(getattr(module, name)):
            algorithm_links.append(f"[`{name}`](../algorithms/{algorithm}.md)")
        else:
            sections.append(f"::: {module_name}.{name}")
    if algorithm_links:
        sections += ["## Algorithms", ", ".join(algorithm_links)]
    return "\n\n".join(sections)


def get_reference_sections() -> dict[str, dict[str, str]]:
    """Returns the path of each reference page, by section and title."""
    return {
        "Options": {
            "Run options": "reference/run-options.md",
            "Tool options": "reference/tool-options.md",
        },
        "Algorithm options": {
            name: f"reference/algorithms/{name}.md" for name in sorted(registry.ALGORITHMS)
        },
        "Python API": {name: f"reference/api/{name}.md" for name in API_MODULES},
    }


def read_root_page(file_name: str) -> str:
    """Returns a Markdown file of the repository root, with its links relative to `docs/`."""
    text = (REPOSITORY_ROOT / file_name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def render_pages() -> dict[str, str]:
    """Returns the Markdown of every generated page, by path."""
    sections = get_reference_sections()
    return {
        "index.md": read_root_page("README.md"),
        "changelog.md": read_root_page("CHANGELOG.md"),
        sections["Options"]["Run options"]: render_run_page(),
        sections["Options"]["Tool options"]: render_tool_page(),
        **{
            path: render_algorithm_page(name)
            for name, path in sections["Algorithm options"].items()
        },
        **{path: render_api_page(name) for name, path in sections["Python API"].items()},
    }


def on_config(config: MkDocsConfig) -> None:
    reference_nav = next(entry["Reference"] for entry in config.nav if "Reference" in entry)
    for section, pages in get_reference_sections().items():
        reference_nav.append({section: [{title: path} for title, path in pages.items()]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, markdown in render_pages().items():
        files.append(File.generated(config, path, content=markdown))


def on_page_markdown(markdown: str, **_: Any) -> str:
    index = "\n\n".join(
        f"## {section}\n\n" + ", ".join(f"[{title}]({path})" for title, path in pages.items())
        for section, pages in get_reference_sections().items()
    )
    return markdown.replace(INDEX_MARKER, index)


def on_post_page(output: str, **_: Any) -> str:
    tag = f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
    return output.replace("<head>", f"<head>{tag}", 1)


def on_post_template(output: str, **_: Any) -> str:
    return on_post_page(output)
