PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: setup seaweedfs demo lint test test-fast test-full soak bench gpu-check

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxresume needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: setup
	@echo "Press Ctrl-C whenever you like, then run 'make demo' again: it goes on where it stopped."
	@echo "To start over, delete runs/demo."
	@$(BIN)/jaxresume train configs/demo.yaml

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck tpu_scripts/*.sh tpu_scripts/lib/*.sh examples/slurm.sbatch

# The S3 server of the tests. Without micromamba they use a `weed` on PATH, or skip.
seaweedfs: setup
	@if [ -x $(VENV)/seaweedfs/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(abspath $(VENV))/seaweedfs" --override-channels --channel conda-forge seaweedfs=4.18; \
	else echo "micromamba is missing, so SeaweedFS is not installed. The tests of s3:// need one of the two on PATH."; fi

test: seaweedfs
	$(PYTEST) -m "not full"

test-fast: setup
	$(PYTEST) -m "not full and not process"

# The TPU compiler and PyTorch: several GB.
$(VENV)/.full: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[full]'
	@touch $@

# The parsers of the schedulers' recipes. SkyPilot's requirements conflict with constraints.txt.
$(VENV)/schedulers/.installed: tests/schedulers/requirements.txt | $(VENV)/.installed
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

test-full: $(VENV)/.full $(VENV)/schedulers/.installed seaweedfs
	$(PYTEST)

soak: setup
	$(BIN)/python -m pytest --capture=no -m full tests/recovery/test_soak.py

BENCHMARKS ?= throughput decoders depth stream pipelines formats bucket_data saves save_check frozen attempts relaunch sigterm agreement goodput month fixed_reduction prepare export pretrained sampling commands

bench: $(VENV)/.full
	@for name in $(BENCHMARKS); do JAX_PLATFORMS=cpu $(BIN)/python benchmarks/$$name.py || exit; done

# It installs nothing, since a rented card may have no network. PARTS picks some parts.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(PARTS)
