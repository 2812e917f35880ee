"""Throughput, learning and reliability benchmarks. See docs/benchmarks.md."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
ENVS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/envs"
PEERS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/peers"
RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks/results"
"""Has one subdirectory per JAX backend, so that a GPU result does not replace a CPU result."""

# Modules shared with the tests are imported as top-level modules, as under pytest.
# `import tests.support` would fail if a dependency installs a package named `tests`.
sys.path.append(str(REPOSITORY_ROOT / "tests/support"))
