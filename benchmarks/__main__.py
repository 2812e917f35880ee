"""Runs the selected cases, stores their results and rewrites the tables in docs/benchmarks.md."""

import argparse
import importlib
import json
import re
import subprocess
import sys

from benchmarks import REPOSITORY_ROOT, RESULTS_DIRECTORY
from benchmarks.harness.parts import measure_parts, select_parts

PAGE = REPOSITORY_ROOT / "docs/benchmarks.md"
CASE_MODULES = {
    path.stem: f"benchmarks.cases.{path.parent.name}.{path.stem}"
    for path in sorted(REPOSITORY_ROOT.glob("benchmarks/cases/*/[!_]*.py"))
}


def import_case(name):
    return importlib.import_module(CASE_MODULES[name])


def format_section(name, result):
    machine = result["machine"]
    hardware = machine["hardware"]
    caption = (
        f"Measured on {hardware['cores']} cores of {hardware['processor']}, device "
        f"{hardware['devices'][0]}, Python {machine['python']}, JAX {machine['packages']['jax']}."
    )
    return f"{import_case(name).format_result(result)}\n\n{caption}"


def render_page():
    """Returns the text of `PAGE`, with the stored results of every backend between its markers."""

    def render_section(match):
        paths = sorted(RESULTS_DIRECTORY.glob(f"*/{match[1]}.json"))
        sections = [format_section(match[1], json.loads(path.read_text())) for path in paths]
        return f"<!-- {match[1]} -->\n{'\n\n'.join(sections) or 'Unmeasured.'}\n<!-- end -->"

    pattern = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(pattern, render_section, PAGE.read_text("utf-8"), flags=re.S)


def get_result_path(name):
    import jax

    return RESULTS_DIRECTORY / jax.default_backend() / f"{name}.json"


def add_machine(result):
    from plywise.storage import system_info

    return result | {"machine": system_info.get_system_info()}


def store_result(name, result):
    """Writes `result`, and the tables and the plot that show it."""
    path, case = get_result_path(name), import_case(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(result, indent=1) + "\n")
    PAGE.write_text(render_page(), "utf-8")
    if hasattr(case, "plot_result"):
        backend = path.parent.name
        filename = f"{name}.png" if backend == "cpu" else f"{name}_{backend}.png"
        case.plot_result(result).savefig(PAGE.with_name(filename), dpi=100)


def run_case_in_parts(name, quick, patterns, resume):
    """Measures the parts that match `patterns`. The stored results of the others are kept."""
    case, path = import_case(name), get_result_path(name)
    part_names = case.list_parts(quick)
    parts = json.loads(path.read_text())["parts"] if path.exists() and not quick else {}

    def make_result():
        return add_machine({"parts": {x: parts[x] for x in part_names if x in parts}})

    def store_part(part_name, part):
        parts[part_name] = part
        if not quick:
            store_result(name, make_result())

    selected_names = select_parts(part_names, patterns or ["*"], parts if resume else ())
    failed_names = measure_parts(case, selected_names, quick, store_part)
    print(f"\n{name}\n\n{format_section(name, make_result())}", flush=True)
    return f"failed parts: {', '.join(failed_names)}" if failed_names else None


def run_case(name, quick, patterns, resume):
    case = import_case(name)
    if hasattr(case, "list_parts"):
        return run_case_in_parts(name, quick, patterns, resume)
    if patterns or resume:
        return f"--parts and --resume require a case that has parts, and {name} has none"
    if (result := case.measure_case(quick)) is None:
        print(f"\nskipped {name}, which requires other hardware; stored results are unchanged")
        return None
    result = add_machine(result)
    print(f"\n{name}\n\n{format_section(name, result)}", flush=True)
    if not quick:
        store_result(name, result)
    return None


def main():
    choices = ", ".join(CASE_MODULES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {choices} (default: all)")
    parser.add_argument(
        "--quick", action="store_true", help="run one seed or repetition, and store no result"
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        metavar="PATTERN",
        help="of a case that has parts, measure only those that match a glob pattern",
    )
    parser.add_argument(
        "--resume", action="store_true", help="of a case that has parts, skip the stored ones"
    )
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - set(CASE_MODULES):
        parser.error(f"unknown cases {sorted(unknown_cases)}; choose from {choices}")
    if len(arguments.cases) == 1:
        return run_case(arguments.cases[0], arguments.quick, arguments.parts, arguments.resume)
    if arguments.parts or arguments.resume:
        parser.error("--parts and --resume require exactly one case")
    # One process per case isolates memory use, caches and failures.
    command = [sys.executable, "-m", "benchmarks", *["--quick"] * arguments.quick]
    exit_codes = [
        subprocess.call([*command, name], cwd=REPOSITORY_ROOT)
        for name in arguments.cases or CASE_MODULES
    ]
    return int(any(exit_codes))


if __name__ == "__main__":
    sys.exit(main())
