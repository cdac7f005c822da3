BIN := .venv/bin
# `make install JAX=jax` installs the CPU build on a machine with an accelerator.
JAX ?= $(shell scripts/get_jax_requirement)
# `make test MARKERS=` includes the slow tests.
MARKERS ?= not slow

.PHONY: install demo test kill-test lint bench

install: .venv/installed

.venv/installed: requirements.txt setup.cfg
	scripts/create_environment
	$(BIN)/python -m pip install --quiet -r requirements.txt "$(JAX)"
	touch $@

demo: install
	$(BIN)/python -m experiments.glyphs --scale quick

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "$(MARKERS)"

kill-test: install
	$(BIN)/python -m pytest -s tests/cli/kill_resume.py

bench: install
	$(BIN)/python -m pip install --quiet -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
