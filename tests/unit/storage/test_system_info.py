"""Memory limits on a mock cgroup tree, and repair of the compilation cache."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from plywise.storage import cgroups, system_info


@pytest.fixture
def get_free_memory(tmp_path, monkeypatch):
    def read_free_memory(membership, root, file_system, contents):
        mount = f"9 1 0:3 {root} {tmp_path}/mount\\040point rw shared:1 - {file_system}\n"
        contents = {f"mount point/{name}": text for name, text in contents.items()}
        contents |= {"cgroup": membership, "mountinfo": f"1 0 0:1 / / rw - ext4 a rw\n{mount}"}
        for name, text in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "PROCESS_DIRECTORY", tmp_path)
        return system_info.get_free_memory(on_device=False)

    return read_free_memory


def test_v2_limit_of_an_ancestor_applies_and_page_cache_is_free(get_free_memory):
    contents = {"job/memory.max": 1000, "job/memory.current": 900}
    contents["job/memory.stat"] = "file 700\nshmem 200\nactive_file 100\ninactive_file 400"
    contents |= {"job/step/memory.max": "max", "job/step/memory.current": 50}
    arguments = "0::/job/step", "/", "cgroup2 cgroup2 rw"
    assert get_free_memory(*arguments, contents) == 1000 - (900 - 100 - 400)
    assert system_info.get_memory_capacity() == 1000
    assert get_free_memory(*arguments, {"job/step/memory.high": 300}) == 300 - 50
    assert get_free_memory(*arguments, {"job/step/memory.max": 40}) == 0


def test_v1_limit_applies_where_the_mount_is_the_containers_own_cgroup(get_free_memory):
    contents = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 500}
    contents["memory.stat"] = "inactive_file 1\ntotal_inactive_file 200"
    arguments = "5:cpu:/\n4:memory:/docker/a\n0::/", "/docker/a", "cgroup cgroup rw,memory"
    assert get_free_memory(*arguments, contents) == 700
    assert get_free_memory(*arguments, {"memory.stat": "hierarchical_memory_limit 800"}) == 300


@pytest.mark.parametrize("membership", ["0::/", "0::/missing", "malformed"])
def test_host_memory_applies_without_a_cgroup_limit(get_free_memory, monkeypatch, membership):
    memory = psutil.virtual_memory()._replace(available=12345)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    contents = {"memory.max": "max", "memory.current": 5}
    assert get_free_memory(membership, "/", "cgroup2 cgroup2 rw", contents) == 12345


CACHE_SCRIPT = """
import pathlib, warnings
from compression import zstd
import jax, numpy as np
from plywise.storage import system_info

warnings.simplefilter("error")
system_info.enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
triple = jax.jit(lambda x: 3 * x)
triple(np.float32(2))
(entry,) = pathlib.Path("plywise/compiled").iterdir()
original = entry.read_bytes()
flipped = original[:-5] + bytes([original[-5] ^ 1]) + original[-4:]
for corrupt in (b"", original[:100], flipped):
    entry.write_bytes(corrupt)
    jax.clear_caches()
    assert triple(np.float32(2)) == 6
    assert entry.read_bytes() != corrupt and zstd.decompress(entry.read_bytes())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the cache directory through XDG")
@pytest.mark.slow
def test_corrupt_compilation_cache_entries_are_replaced(tmp_path):
    environment_variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment_variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    subprocess.run([sys.executable, "-c", CACHE_SCRIPT], env=environment_variables, check=True)
