PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
UV_VENV ?= .uv
UV := $(UV_VENV)/bin/uv

# Like pip, trust the system's certificate store, which holds the certificate of a proxy.
export UV_SYSTEM_CERTS ?= 1
# Without cached bytecode, every process compiles torch again at its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest install

demo: $(VENV)/.installed-core
	$(BIN)/tt demo

test: $(VENV)/.installed-dev
	$(MAKE) --jobs 2 lint pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each test process gets one thread: on shared cores, threads spend their time waiting for each other.
# Files run in path order: by default those with few, slow tests would come last, and leave one process idle.
pytest: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

install: $(VENV)/.installed-dev

$(VENV)/.installed-core: pyproject.toml .python-version | $(UV) $(BIN)/python$(PYTHON_VERSION)
	$(UV) pip install --python $(BIN)/python --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml .python-version | $(UV) $(BIN)/python$(PYTHON_VERSION)
	$(UV) pip install --python $(BIN)/python --editable ".[dev]"
	touch $@

# uv finds the interpreter, or downloads it. An environment of another Python version is replaced.
$(BIN)/python$(PYTHON_VERSION): | $(UV)
	@$(UV) venv --clear --seed --python $(PYTHON_VERSION) $(VENV) \
		|| { echo "Cannot create $(VENV). Check that python$(PYTHON_VERSION) is installed and on PATH." >&2; exit 1; }

$(UV):
	python3 -m venv $(UV_VENV)
	$(UV_VENV)/bin/pip install --quiet "uv>=0.14"
