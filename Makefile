# make demo [DATA=folder]                 trains a small network
# make test                               runs every check
# make bench [PHOTOS=dir COCO=dir MOLECULES=file VIDEOS=dir SPEECH=dir]  runs the benchmarks and rewrites docs/performance.md
# make gpu-check [PHOTOS=dir]             runs the CUDA tests, and trains ResNet-50 from each loader
# Each but gpu-check installs what it needs into VENV first. ARGS goes to the program that it runs.

VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(max(os.cpu_count(), 2), 8))")
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find native)

# Tests must reach nothing but loopback, and some libraries probe cloud metadata addresses by default.
LOOPBACK := sh -c 'PATH=$$PATH:/usr/sbin:/sbin ip link set lo up && exec "$$@"' --
ISOLATED = $(shell for how in -n -rn; do \
	unshare $$how $(LOOPBACK) true 2>/dev/null && echo unshare $$how && break; done)

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.stoker
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)") $(ARGS)

# Tests start many interpreters. Under PYTHONDONTWRITEBYTECODE, each would spend half a second compiling Stoker.
test: lint
	$(BIN)/python -m compileall -q src benchmarks
	$(if $(ISOLATED),$(ISOLATED) $(LOOPBACK)) $(BIN)/python -m pytest -n $(JOBS) $(ARGS)

lint: $(VENV)/.group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.group-bench
	$(BIN)/python -m benchmarks $(if $(PHOTOS),--photos "$(PHOTOS)") \
		$(if $(COCO),--coco "$(COCO)") $(if $(VIDEOS),--videos "$(VIDEOS)") $(if $(SPEECH),--speech "$(SPEECH)") \
		$(if $(MOLECULES),--molecules "$(MOLECULES)") $(if $(WORK),--work "$(WORK)") $(ARGS)
	$(BIN)/python -m benchmarks.publish $(if $(WORK),--work "$(WORK)")

# It installs nothing, because a GPU machine may have no network and no compiler. Without VENV it uses PYTHON.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check \
		$(if $(PHOTOS),--photos "$(PHOTOS)") $(if $(WORK),--work "$(WORK)") $(ARGS)

# Dependency groups need pip 25.1.
$(VENV)/.pip:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --quiet "pip>=25.1"
	touch $@

# Editable, so that only a change to the native code or to the dependencies calls for installing again.
$(VENV)/.stoker: pyproject.toml $(NATIVE) | $(VENV)/.pip
	$(PIP) --editable .
	touch $@

$(VENV)/.group-test $(VENV)/.group-bench: $(VENV)/.group-%: pyproject.toml | $(VENV)/.stoker
	$(PIP) --group $*
	touch $@
