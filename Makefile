PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-interop test-windows test-install lint docs

# Installing builds the bridge, so an edit of its sources installs again. The build is not isolated,
# because each copy of zig takes minutes to compile the systems' C libraries, and the tests need one.
$(BIN)/.installed: pyproject.toml $(wildcard ggufkit/bridge/*.[ch] ggufkit/bridge/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml > .venv/build-requirements.txt
	$(BIN)/python -m pip install --quiet --requirement .venv/build-requirements.txt editables
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

# Plan, quantize and stream the trained fixture. Streaming needs llama.cpp on the PATH.
demo: $(BIN)/.installed
	scripts/demo.sh

test: $(BIN)/.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 -m "not long"

# Fuzzing, random chains of commands and whole matrices of cases.
test-long: $(BIN)/.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 -m long

# The first run builds llama.cpp and downloads a few small models, into ~/.cache/ggufkit-oracles.
test-interop: $(BIN)/.installed
	$(BIN)/python -m pytest -q --interop

# `make test` in a Python for Windows, under Wine.
test-windows: $(BIN)/.installed
	$(BIN)/python -m oracles.wine -m pytest -q --numprocesses auto --maxprocesses 4 -m "not long" \
		-p no:cacheprovider

# A wheel, and an install from this repository's last commit, each in a new environment.
# It shares llama.cpp and its models with test-interop.
test-install: $(BIN)/.installed
	PYTHON=$(PYTHON) scripts/check_install.sh

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ggufkit
	$(BIN)/mypy --strict --platform win32 --follow-imports silent --cache-dir .mypy_cache/windows \
		ggufkit/windows.py ggufkit/run/process.py
	$(BIN)/lint-imports

# The command reference, from --help.
docs: $(BIN)/.installed
	$(BIN)/python -m scripts.write_reference
