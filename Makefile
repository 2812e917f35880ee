PYTHON ?= python3.14
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -p no:anyio --numprocesses 2 --dist loadfile --no-loadscope-reorder -q
# The tests of an extra that is not installed are skipped: `make test SUITES=` leaves them all out.
SUITES ?= ,atari,cluster,compiled,jumanji,minari,mujoco,multiagent,onnx,playground,robotics,serve,tables,tune,video$(if $(SWIG),$(BOX2D))
# Box2D is built from its source, with SWIG.
SWIG := $(shell command -v swig)
BOX2D := ,box2d
# The extras whose types the source uses.
TYPED := ,cluster,onnx,serve,tables,tune

.PHONY: demo test test-fast lint docs benchmarks

demo: .venv/product
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/plywise train ppo CartPole-v1 --until 475 --out $$out && \
	$(BIN)/plywise eval $$out --episodes 100

test: .venv/test
	$(PYTEST)

test-fast: .venv/test
	$(PYTEST) tests/unit -m 'not slow'

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	$(BIN)/mkdocs build --strict

benchmarks: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[lint$(TYPED)]'
	@touch $@

.venv/docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	@touch $@

# gymnax holds JAX and Gymnasium back, but runs on the latest, which users without it get.
.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test$(SUITES)]'
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts jax gymnasium
	@touch $@
