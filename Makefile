PYTHON ?= python3
BIN := .venv/bin
USABLE := .venv/.usable
READY := .venv/.installed
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow lint install

demo: $(USABLE)
	@$(BIN)/stabgap demo

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): $(USABLE)
	$(INSTALL) --editable '.[dev]'
	@touch $@

$(USABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stabgap needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@echo "Installing; with PyTorch this is several gigabytes and takes some minutes."
	$(INSTALL) --editable .
	@touch $@
