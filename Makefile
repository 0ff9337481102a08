PYTHON ?= python3
BIN := .venv/bin
GGUFKIT := $(BIN)/ggufkit

.PHONY: demo test test-interop test-install lint docs

$(BIN)/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# Cluster the trained fixture, prove the result, and measure the gain on this machine's disk.
demo: $(BIN)/.installed
	rm -rf demo && mkdir demo
	$(GGUFKIT) repack --cluster-ngrams fixtures/tiny-qwen4exp.gguf -o demo/tiny.gguf \
		--corpus fixtures/calibration.txt --text fixtures/held-out.txt --hot-gib 0.004
	$(GGUFKIT) verify fixtures/tiny-qwen4exp.gguf demo/tiny.gguf
	$(GGUFKIT) bench demo/tiny.gguf --against fixtures/tiny-qwen4exp.gguf \
		--text fixtures/held-out.txt --tokens 32 --batch 32

test: $(BIN)/.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4

# The first run builds llama.cpp and downloads a few small models, into ~/.cache/ggufkit-oracles.
test-interop: $(BIN)/.installed
	$(BIN)/python -m pytest -q --interop

# A wheel, and an install from this repository's last commit, each in a new environment.
# It shares llama.cpp and its models with test-interop.
test-install: $(BIN)/.installed
	PYTHON=$(PYTHON) scripts/check_install.sh

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ggufkit
	$(BIN)/lint-imports

# The command reference, from --help.
docs: $(BIN)/.installed
	$(BIN)/python -m scripts.write_reference
