PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow lint stubs

demo: $(VENV)/.trainer
	@exec $(BIN)/python -m dyncp.demo

# The planner is compiled first, so that no test's deadline has to allow for that.
test: $(VENV)/.dev
	$(BIN)/python -c 'from scheduler_service.planning import warm_up; warm_up()'
	$(BIN)/python -m pytest -q -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slow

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
