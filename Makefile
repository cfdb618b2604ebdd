PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Two workers, because a test often waits for its own processes. A file's tests share fixtures.
PYTEST_FLAGS ?= -q --numprocesses 2 --dist loadfile --hypothesis-profile ci

.PHONY: check-gpu demo test test-slow lint stubs

demo: $(VENV)/.trainer
	@exec $(BIN)/python -m dyncp.demo

# The source and the planner are compiled first, so that the tests' processes start quickly.
test: $(VENV)/.dev $(VENV)/.gpu-packages
	$(BIN)/python -m compileall -q dyncp scheduler_service trainer tests
	$(BIN)/python -c 'from scheduler_service.planning import warm_up; warm_up()'
	$(BIN)/python -m pytest $(PYTEST_FLAGS) -m "not slow"

# xdist would keep the files with the fewest tests for the end, and here those take longest.
test-slow: $(VENV)/.dev $(VENV)/.gpu-packages $(VENV)/.vision-packages
	$(BIN)/python -m pytest $(PYTEST_FLAGS) --no-loadscope-reorder -m slow

CHECK_RANKS ?= gpu
CHECK_SHARED_RANKS ?= 2 4
# A small model, as its gradients cross loopback, on the kernel that has nothing to compile.
CHECK_SHARED_FLAGS ?= --steps 1 --max-seqlen-per-dp-cp-rank 1024 --num-layers 1 --hidden-size 512 \
	--num-attention-heads 4 --num-query-groups 2 --attention-kernel fa2 \
	--distributed-timeout-minutes 2
CHECK_ATTENTION ?= --device cuda --tokens 32768 --heads 32 --kv-heads 8 --head-dim 128 \
	--median-lengths 2048 256 --repeats 3
CHECK_STEPS ?= --steps 2 --global-batch-size 32 --seq-length 65536 --num-layers 4 \
	--hidden-size 2048 --num-attention-heads 16 --num-query-groups 4

check-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'
	@$(MAKE) --no-print-directory --keep-going check-machine

# These use the machine's own Python and torch, so they install nothing and need no network.
# The most important come first, in case the machine is lent for a limited time.
CHECKS := check-cluster check-shared check-fast-step check-attention check-tests check-steps
.PHONY: check-machine $(CHECKS)
.NOTPARALLEL:
check-machine: $(CHECKS)
$(CHECKS): export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
$(CHECKS): export PYTHONUNBUFFERED := 1
$(CHECKS): export GLOO_SOCKET_IFNAME ?= lo
$(CHECKS): export FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED ?= 1
TORCHRUN = $(PYTHON) -m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
	--local-addr 127.0.0.1

check-cluster:
	$(TORCHRUN) --nproc-per-node $(CHECK_RANKS) -m dyncp.check $(CHECK_FLAGS)

# Several NCCL ranks on one GPU. Their times mean nothing, so their reports get names of their own.
check-shared:
	set -e; for ranks in $(CHECK_SHARED_RANKS); do \
		launch="$(TORCHRUN) --nproc-per-node $$ranks scripts/share_one_gpu.py"; \
		$$launch -m tests.attention.rings_in_flight; \
		$$launch -m dyncp.check --report dyncp-check-shared-$$ranks.json \
			--save-cost-file dyncp-cost-shared-$$ranks.json $(CHECK_SHARED_FLAGS); \
	done

check-tests:
	$(PYTHON) -m pytest -q -m 'gpu and not slow' $$(grep -rl --include='test_*.py' 'mark\.gpu' tests)

check-attention:
	$(PYTHON) benchmarks/attention.py --ranks 1 --only pack merging window memory $(CHECK_ATTENTION)

check-steps:
	$(PYTHON) benchmarks/step.py replay $(CHECK_STEPS)

check-fast-step:
	$(PYTHON) benchmarks/fast_step.py $(CHECK_FAST_STEP)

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
# After Triton and Liger come FlashAttention 4 and all that it needs besides torch. The two cuda
# packages are pinned here, since constraints.txt would also bind a CUDA build of torch to them.
GPU_PACKAGES := $(patsubst %,'%; sys_platform == "linux"',triton liger-kernel flash-attn-4 \
	apache-tvm-ffi einops quack-kernels torch-c-dlpack-ext cuda-bindings==13.5.1 \
	cuda-pathfinder==1.10.2 nvidia-cutlass-dsl $(addprefix nvidia-cutlass-dsl-libs-,base core cu12))
$(VENV)/.gpu-packages: Makefile constraints.txt | $(BIN)/pip
	rm -rf $(VENV)/gpu-packages
	$(INSTALL) --no-deps --target $(VENV)/gpu-packages $(GPU_PACKAGES)
	@touch $@

# Only the processes of tests/vision_process.py import from this folder.
$(VENV)/.vision-packages: Makefile constraints.txt | $(BIN)/pip
	rm -rf $(VENV)/vision-packages
	$(INSTALL) --no-deps --target $(VENV)/vision-packages torchvision av
	@touch $@
