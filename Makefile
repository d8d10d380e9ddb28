PYTHON ?= python3
BIN := .venv/bin
USABLE := .venv/.usable
READY := .venv/.installed
AXE := .venv/node_modules/axe-core
# A file's tests share their fixtures, so each file goes to one process. Threads that spin while
# they wait would take the other process's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test-quick test test-slow lint install

demo: $(USABLE)
	@$(BIN)/stabgap demo

test-quick: $(READY)
	OMP_NUM_THREADS=1 $(PYTEST) -m "not slow" tests/methods tests/training tests/evaluation tests/scenarios \
		--deselect tests/methods/test_methods.py::test_it_passes_the_shared_checks

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY) $(AXE)
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): $(USABLE)
	$(INSTALL) --editable '.[dev]'
	@touch $@

# Without npm this fails, and the test of accessibility skips.
$(AXE): | $(USABLE)
	-npm install --silent --prefix .venv --no-save --no-package-lock --ignore-scripts axe-core@4.13.0

$(USABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stabgap needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@echo "Installing; with PyTorch this is several gigabytes and takes some minutes."
	$(INSTALL) --editable .
	@touch $@
