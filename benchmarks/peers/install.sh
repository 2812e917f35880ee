#!/usr/bin/env bash
# Installs the named peer libraries (default: all), each into its own virtual environment.
set -euo pipefail
peers=("$@")
[ $# -gt 0 ] || peers=(baselines rejax lightzero agilerl mbrl d3rlpy)
for peer in "${peers[@]}"; do
    venv="$(dirname "$0")/.venv/$peer"
    # JAX peers use the same Python as plywise, and so the latest JAX that they support. The other
    # peers are pinned to Python and PyTorch versions that they are known to run on.
    [[ $peer == baselines || $peer == rejax ]] && version=3.14 || version=3.11
    PYENV_VERSION=$version "python$version" -m venv --clear "$venv"
    case "$peer" in
    baselines)
        "$venv/bin/pip" install stable-baselines3 sb3-contrib sbx-rl \
            'gymnasium[atari,box2d,mujoco]' gymnasium-robotics opencv-python-headless
        ;;
    rejax)
        "$venv/bin/pip" install rejax gymnax==0.0.9
        ;;
    lightzero)
        "$venv/bin/pip" install torch==2.13.0 uv
        # LightZero needs an older setuptools than PyTorch allows, and both work with it.
        echo "setuptools==66.1.1" > "$venv/overrides.txt"
        "$venv/bin/uv" pip install --python "$venv/bin/python" --override "$venv/overrides.txt" \
            LightZero==0.2.0 torch==2.13.0 numba
        ;;
    agilerl)
        "$venv/bin/pip" install torch==2.13.0 uv
        "$venv/bin/uv" pip install --python "$venv/bin/python" agilerl peft torch==2.13.0
        ;;
    mbrl)
        "$venv/bin/pip" install torch==2.13.0 uv
        # The Hydra that it pins does not import on Python 3.11.
        echo "hydra-core==1.3.2" > "$venv/overrides.txt"
        "$venv/bin/uv" pip install --python "$venv/bin/python" --override "$venv/overrides.txt" \
            mbrl==0.1.5 torch==2.13.0 'numpy<2'
        ;;
    d3rlpy)
        "$venv/bin/pip" install --no-compile torch==2.13.0 uv
        "$venv/bin/uv" pip install --python "$venv/bin/python" d3rlpy torch==2.13.0
        ;;
    *)
        echo "unknown peer $peer; choose from baselines, rejax, lightzero, agilerl, mbrl and d3rlpy" >&2
        exit 2
        ;;
    esac
done
