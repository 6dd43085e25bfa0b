# `make demo` and `make test` do all their own set-up. `make demo PRESET=fast` downloads no model.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION) python3 python
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null

.PHONY: demo test force

demo: $(VENV)/.installed
	$(BIN)/kbgate demo $(if $(PRESET),--preset $(PRESET))
	@echo
	@echo 'To put kbgate on your path first: . $(BIN)/activate'

# The tests' models are tiny, so more threads in each worker would only spin. Many tests start a process, which
# is slow without cached bytecode.
test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

# Runs every time, but changes its target only when it rebuilds an environment that is incomplete or from another
# Python. Candidates are run, not just looked up, because a pyenv shim exists even for a version that is not active.
$(VENV)/pyvenv.cfg: force
	@if [ -x $(BIN)/pip ] && $(BIN)/python $(CHECK_VERSION); then exit 0; fi; \
	if [ ! -e $@ ] && [ -n "$$(ls -A $(VENV) 2>/dev/null)" ]; then \
		echo '$(VENV) is not a virtual environment. Move it, or pass VENV=DIRECTORY.' >&2; exit 1; \
	fi; \
	for python in $(PYTHON); do \
		if "$$python" $(CHECK_VERSION); then exec "$$python" -m venv --clear $(VENV); fi; \
	done; \
	if command -v uv >/dev/null; then exec uv venv --clear --seed --python $(PYTHON_VERSION) $(VENV); fi; \
	echo 'kbgate needs Python $(PYTHON_VERSION), which was not found. Install it from https://www.python.org/downloads/,' \
		'install uv (https://docs.astral.sh/uv/), which fetches it, or pass PYTHON=PATH.' >&2; \
	exit 1

$(VENV)/.installed: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) '.[dev,ray]'
	touch $(VENV)/.installed $@
