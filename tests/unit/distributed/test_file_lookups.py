"""A worker's lookup of an unsent file is reported, whichever function performs it."""

import json
import subprocess
import sys
from pathlib import Path

WORKER_SCRIPT = """
import configparser, contextlib, glob, json, os, pathlib, sys
import numpy as np
from plywise import UsageError
from plywise.distributed.file_lookups import LookupRecorder, require_files_sent

learner, root = os.getcwd(), pathlib.Path(sys.argv[1])
mirror = pathlib.Path(f"{root}{learner}")
(mirror / "maps").mkdir(parents=True)
(mirror / "maps/sent.map").touch()
os.chdir(mirror)
recorder = LookupRecorder(root, pathlib.Path(learner))
recorder.install_hooks()
results = []
for expression in sys.argv[2:]:
    with contextlib.suppress(OSError):
        eval(expression)
    try:
        lookups = recorder.get_lookups(should_clear=True)
        results.append(require_files_sent(lookups))
    except UsageError as error:
        results.append(str(error).split()[4].removeprefix(learner + "/").rstrip(","))
print(json.dumps(results))
"""
EXPECTED_PATHS = {
    "os.path.exists('a.txt')": "a.txt",
    "pathlib.Path('b[1].txt').is_file()": "b[1].txt",
    "open(file='c.txt')": "c.txt",
    "pathlib.Path('d.txt').read_text()": "d.txt",
    "os.access('e.txt', os.R_OK)": "e.txt",
    "np.load('f.npy')": "f.npy",
    "configparser.ConfigParser().read('g.ini')": "g.ini",
    "os.path.isdir('levels')": "levels",
    "glob.glob('maps/*.map')": "maps/other.map",
    "list(pathlib.Path().rglob('*.level'))": "levels/1.level",
    "os.listdir('maps')": "maps/other.map",
    "os.path.exists(learner + '/a.txt')": None,  # Absolute paths match on a single host.
    "os.path.exists('nowhere.txt')": None,
    "glob.glob('maps/s*.map'), list(pathlib.Path().glob('m*/s*'))": None,
    "os.path.exists('logs') or os.mkdir('logs')": None,
    "__import__('importlib.metadata').metadata.version('numpy')": None,
}


def test_lookups_of_unsent_files_are_reported(tmp_path_factory):
    names = ["a.txt", "b[1].txt", "c.txt", "d.txt", "e.txt", "f.npy", "g.ini", "logs/learner.log"]
    for name in [*names, "levels/1.level", "maps/sent.map", "maps/other.map"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    (script := Path("worker.py").absolute()).write_text(WORKER_SCRIPT)
    command = [sys.executable, script, tmp_path_factory.mktemp("root"), *EXPECTED_PATHS]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert dict(zip(EXPECTED_PATHS, results, strict=True)) == EXPECTED_PATHS
