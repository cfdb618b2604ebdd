PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: check-gpu demo test test-slow lint stubs

demo: $(VENV)/.trainer
	@exec $(BIN)/python -m dyncp.demo

# The source and the planner are compiled first, so that the tests' processes start quickly.
test: $(VENV)/.dev $(VENV)/.gpu-packages
	$(BIN)/python -m compileall -q dyncp scheduler_service trainer
	$(BIN)/python -c 'from scheduler_service.planning import warm_up; warm_up()'
	$(BIN)/python -m pytest -q -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/.gpu-packages
	$(BIN)/python -m pytest -q -m slow

CHECK_RANKS ?= gpu
CHECK_ATTENTION ?= --device cuda --tokens 32768 --heads 32 --kv-heads 8 --head-dim 128 \
	--median-lengths 2048 256
CHECK_STEPS ?= --steps 3 --global-batch-size 32 --seq-length 65536 --num-layers 4 \
	--hidden-size 2048 --num-attention-heads 16 --num-query-groups 4

check-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'
	@$(MAKE) --no-print-directory --keep-going check-machine

# These use the machine's own Python and torch, so they install nothing and need no network.
CHECKS := check-cluster check-tests check-attention check-steps
.PHONY: check-machine $(CHECKS)
.NOTPARALLEL:
check-machine: $(CHECKS)
$(CHECKS): export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
$(CHECKS): export GLOO_SOCKET_IFNAME ?= lo

check-cluster:
	$(PYTHON) -m torch.distributed.run --nproc-per-node $(CHECK_RANKS) --rdzv-backend c10d \
		--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m dyncp.check $(CHECK_FLAGS)

check-tests:
	$(PYTHON) -m pytest -q -m gpu $$(grep -rl --include='test_*.py' 'mark\.gpu' tests)

check-attention:
	$(PYTHON) benchmarks/attention.py --ranks 1 --only pack window memory $(CHECK_ATTENTION)

check-steps:
	$(PYTHON) benchmarks/step.py replay $(CHECK_STEPS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stubs:
	PYTHON=$(PYTHON) scripts/generate_stubs.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dyncp needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for one extra of pyproject.toml.
$(VENV)/.trainer $(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$(subst .,,$(@F))]'
	@touch $@

# Only the processes of tests/triton_process.py import from this folder. Beside torch, these
# packages would be imported by every rank of every test.
GPU_PACKAGES := 'triton; sys_platform == "linux"'
$(VENV)/.gpu-packages: Makefile constraints.txt | $(BIN)/pip
	rm -rf $(VENV)/gpu-packages
	$(INSTALL) --no-deps --target $(VENV)/gpu-packages $(GPU_PACKAGES)
	@touch $@
