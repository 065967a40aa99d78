PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo setup seaweedfs lint test test-fast test-full check-install soak bench gpu-check

setup: $(VENV)/.installed

demo: $(VENV)/.base
	@echo "Press Ctrl-C whenever you like, then run 'make demo' again: it goes on where it stopped."
	@echo "To start over, delete runs/demo."
	@$(BIN)/jaxresume train configs/demo.yaml

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck tpu_scripts/*.sh tpu_scripts/lib/*.sh examples/slurm.sbatch

test: seaweedfs
	$(PYTEST) -m "not full"

test-fast: setup
	$(PYTEST) -m "not full and not process"

test-full: $(VENV)/.full $(VENV)/.tpu $(VENV)/schedulers/.installed seaweedfs
	$(PYTEST) -m "not install"

check-install: setup
	$(PYTEST) -m install

soak: seaweedfs
	$(PYTEST) -rfEsP -m full tests/recovery/test_soak.py

BENCHMARKS ?= throughput decoders depth stream pipelines formats bucket_data saves save_check frozen attempts relaunch sigterm agreement goodput month fixed_reduction prepare export pretrained sampling commands

bench: $(VENV)/.bench
	@failed=; for name in $(BENCHMARKS); do \
		echo "=== $$name"; \
		JAX_PLATFORMS=cpu $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; \
	if [ -n "$$failed" ]; then echo "These benchmarks failed:$$failed" >&2; exit 1; fi

# It installs nothing, since a rented card may have no network. PARTS picks some parts.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(PARTS)

# The rules below install things. An empty file in $(VENV) records each finished installation.

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxresume needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.base

# PyTorch makes this several GB.
$(VENV)/.bench: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[bench]'
	@touch $@ $(VENV)/.base

$(VENV)/.full: $(VENV)/.installed
	$(INSTALL) '.[full]'
	@touch $@ $(VENV)/.bench

# The TPU compiler exists only for x86-64 Linux. After a failure, the next `make` tries again.
$(VENV)/.tpu: $(VENV)/.full
	@echo "$(INSTALL) '.[tpu]'"
	@$(INSTALL) '.[tpu]' && touch $@ || \
		echo "The TPU compiler could not be installed. Its tests will be skipped, and listed at the end."

# The parsers of the schedulers' recipes. SkyPilot's requirements conflict with constraints.txt.
$(VENV)/schedulers/.installed: tests/schedulers/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# The S3 server of the tests. Without micromamba they use a `weed` on PATH, or skip.
seaweedfs: setup
	@if [ -x $(VENV)/seaweedfs/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(abspath $(VENV))/seaweedfs" --override-channels --channel conda-forge seaweedfs=4.18; \
	else echo "micromamba is missing, so SeaweedFS is not installed. The tests of s3:// need one of the two on PATH."; fi
