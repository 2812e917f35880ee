"""The `export` function, which writes a policy to a file that runs without plywise."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jaxtyping import PyTree

from plywise.config.run_options import pop_user_code_options
from plywise.core.errors import UsageError, require_extra
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.options import validate_option
from plywise.core.precision import use_precision
from plywise.core.pytree import Arrays
from plywise.core.types import JsonObject, OptionValues
from plywise.exporters import verification
from plywise.exporters.options import ExportOptions, Format
from plywise.exporters.programs import Program, make_network_programs, make_policy_program
from plywise.exporters.signature import NamedArrays, NamedShapes
from plywise.exporters.snapshot import read_run_snapshot
from plywise.exporters.stablehlo import StableHloWriter
from plywise.inference.policy import Policy, load
from plywise.inference.stateless_policy import StatelessPolicy
from plywise.storage.atomic_files import replace_atomically
from plywise.storage.output_paths import require_replaceable, reserve_default_path
from plywise.storage.run_directory import RunDirectory, RunPath

if TYPE_CHECKING:
    from plywise.exporters.onnx.converter import OnnxWriter

EXPORT_MARKER = b'{"exported_by": "plywise '
"""The start of the embedded metadata, which distinguishes an earlier export from other files."""


@dataclasses.dataclass(frozen=True)
class ExportResult:
    files: dict[Path, JsonObject]
    """Each written file's metadata, by path. The requested file is first."""

    @property
    def path(self) -> Path:
        return next(iter(self.files))


class _TracedProgram(NamedTuple):
    program: Program
    writer: StableHloWriter | OnnxWriter
    reference: Callable[[PyTree, Arrays], NamedArrays] | None
    """The jitted JAX program, if it has outputs that `Policy.act` does not return."""


class Exporter:
    """Exports any number of weight versions of one policy, and traces the policy only once."""

    def __init__(
        self,
        policy: Policy,
        format: Format,
        masked_actions: Sequence[int] = (),
        deterministic: bool = True,
    ):
        """Raises `UsageError` if `policy` cannot be exported in `format`."""
        self.format = validate_option("format", format, Format)
        self._writer_class: type[StableHloWriter | OnnxWriter] = StableHloWriter
        if format == "onnx":
            require_extra("the ONNX format", "onnx", "onnx", "onnxruntime")
            from plywise.exporters.onnx.converter import OnnxWriter

            self._writer_class = OnnxWriter
        self._reference_policy = verification.make_reference_policy(policy, deterministic)
        self._stateless_policy = StatelessPolicy(policy, deterministic)
        self.exports_actions = not (format == "onnx" and self._stateless_policy.uses_search)
        """False if only a planner's networks are exported, without its search."""
        self._program_cache: dict[tuple[str, ...], _TracedProgram] = {}
        self._trace_programs(masked_actions)

    def _trace_programs(self, masked_actions: Sequence[int]) -> list[_TracedProgram]:
        """Returns the traced programs, cached by input names: a run's first mask adds an input."""
        stateless_policy, traced_programs = self._stateless_policy, []
        for program in (
            [make_policy_program(stateless_policy, masked_actions)]
            if self.exports_actions
            else make_network_programs(stateless_policy)
        ):
            if (cache_key := (program.name, *program.inputs)) not in self._program_cache:
                with _use_full_precision():
                    writer = self._writer_class(
                        program, stateless_policy.weight_shapes, stateless_policy.uses_search
                    )
                needs_reference = not self.exports_actions or "logits" in writer.outputs
                reference_function = (
                    jax.jit(jax.vmap(program.function, (None, 0))) if needs_reference else None
                )
                self._program_cache[cache_key] = _TracedProgram(program, writer, reference_function)
            traced_programs.append(self._program_cache[cache_key])
        return traced_programs

    def write_files(
        self,
        weights: PyTree,
        steps: int,
        version: int,
        masked_actions: Sequence[int],
        path: RunPath,
    ) -> ExportResult:
        """Exports `weights` to `path`. No file is written until every program has been verified."""
        main_path, spec, traced_programs = (
            Path(path),
            self._stateless_policy.spec,
            self._trace_programs(masked_actions),
        )
        paths = [
            main_path,
            *(
                main_path.with_stem(f"{main_path.stem}.{traced_program.program.name}")
                for traced_program in traced_programs[1:]
            ),
        ]
        for file_path in paths:
            _check_output_path(file_path)
        metadata_by_path, contents_by_path = {}, {}
        for file_path, (program, writer, reference_function) in zip(
            paths, traced_programs, strict=True
        ):
            metadata_by_path[file_path] = file_metadata = self._make_metadata(
                program, writer.outputs, steps, version
            )
            with _use_full_precision():
                contents_by_path[file_path] = writer.serialise_program(weights, file_metadata)
                run_program = writer.make_runner(contents_by_path[file_path], weights)
                if self.exports_actions:
                    verification.verify_policy(
                        run_program, program, self._reference_policy, weights
                    )
                if reference_function:
                    verification.verify_networks(
                        run_program, program, spec, partial(reference_function, weights)
                    )
        _write_files_atomically(contents_by_path)
        return ExportResult(metadata_by_path)

    def _make_metadata(
        self, program: Program, outputs: NamedShapes, steps: int, version: int
    ) -> JsonObject:
        def describe_shapes(shapes: NamedShapes) -> JsonObject:
            return {
                name: {"shape": ["batch", *x.shape], "dtype": str(x.dtype)}
                for name, x in shapes.items()
            }

        stateless_policy = self._stateless_policy
        spec = stateless_policy.spec.drop_privileged_keys().to_json()
        return {
            "exported_by": f"plywise {metadata.version('plywise')}",
            "jax": jax.__version__,
            "format": self.format,
            "compatibility": self._writer_class.describe_compatibility(),
            "deterministic": stateless_policy.deterministic,
            "algorithm": stateless_policy.algorithm,
            "program": program.name,
            "version": int(version),
            "steps": int(steps),
            "inputs": describe_shapes(program.inputs),
            "outputs": describe_shapes(outputs),
            "discount": stateless_policy.agent.options.to_dict()["discount"],
            **{
                key: spec[key] for key in ("observation_space", "action_space", "players", "agents")
            },
        }


@contextlib.contextmanager
def _use_full_precision() -> Iterator[None]:
    """Prevents the rounding of matmul operands, by an accelerator or by a run in bfloat16."""
    with jax.default_matmul_precision("highest"), use_precision("float32"):
        yield


def _check_output_path(path: Path) -> None:
    require_replaceable(path, EXPORT_MARKER, "is not a plywise export")


def _write_files_atomically(contents_by_path: dict[Path, bytes]) -> None:
    """Writes each file. The first is renamed last, so the others exist once it does."""
    with contextlib.ExitStack() as stack:
        for path, data in contents_by_path.items():
            stack.enter_context(replace_atomically(path)).write_bytes(data)


@apply_jax_settings
def export(run: RunPath, out: RunPath | None = None, **options: Any) -> ExportResult:
    """Writes the best policy of `run` to `out`, as StableHLO or ONNX.

    `options` are the fields of `ExportOptions`, and any custom code that the policy needs.
    """
    user_code = pop_user_code_options(options)
    export_options = ExportOptions(out=None if out is None else os.fspath(out), **options)
    formats_by_suffix: dict[str, Format] = {".onnx": "onnx", ".stablehlo": "stablehlo"}
    implied_format = formats_by_suffix.get(Path(export_options.out or "").suffix.lower())
    format = export_options.format or implied_format or "stablehlo"
    if implied_format not in (None, format):
        raise UsageError(
            f"the extension of {out} implies {implied_format}, but format is {format}; change one "
            "of them"
        )
    if export_options.out:
        return _export_run(
            run, Path(export_options.out).expanduser(), format, export_options, user_code
        )
    with reserve_default_path(Path(f"policy.{format}")) as path:
        return _export_run(run, path, format, export_options, user_code)


def _export_run(
    run: RunPath,
    path: Path,
    format: Format,
    export_options: ExportOptions,
    user_code: OptionValues,
) -> ExportResult:
    _check_output_path(path)
    policy = load(run, "latest" if export_options.latest else "best", **user_code)
    snapshot = read_run_snapshot(RunDirectory(run), policy, latest=export_options.latest)
    action_values = range(sum(policy.spec.actions.sizes))
    if not action_values:
        export_options.reject_inactive_options(["masks"], "without discrete actions")
    masked_actions = action_values if export_options.masks else snapshot.masked_actions
    exporter = Exporter(policy, format, masked_actions, export_options.deterministic)
    if not exporter.exports_actions:
        export_options.reject_inactive_options(
            ["masks", "deterministic"], "when only a planner's networks are exported"
        )
    return exporter.write_files(
        snapshot.weights, snapshot.steps, snapshot.version, masked_actions, path
    )
