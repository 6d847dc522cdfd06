# docs/development.md describes the targets and these variables.
DATA =
ARGS =
JOBS = 2
VENV = .venv
IPU_VENV = .venv-ipu
PYTHON38 ?= python3.8
# The pins are for 3.11. It is run, not just looked up, because a version manager's shim may lead nowhere.
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)

is_python = "$(1)" -V 2>/dev/null | grep -qF 'Python $(2).'
pip = $(VENV)/bin/python -m pip
install = if $(call is_python,$(VENV)/bin/python,3.11); then pins='--constraint constraints.txt'; \
	else pins=; echo "This is not Python 3.11, so versions come from the ranges in pyproject.toml."; fi; \
	$(pip) install --quiet $$pins --editable '$(1)'
KERNELS = raykg/kernels/__pycache__/kernels.stamp
# Each job has a Ray of its own. A file's tests stay together, since they share actors.
pytest = -m pytest --numprocesses=$(JOBS) --dist=loadfile --ignore=tests/benchmarks

.PHONY: run test test-quick test-slow test-benchmarks lint docs benchmark test-ipu-stack install install-ipu-stack

run: $(VENV)/raykg.stamp $(KERNELS)
	$(VENV)/bin/raykg run $(if $(DATA),"$(DATA)") $(ARGS)

test: $(VENV)/extra-dev.stamp $(KERNELS)
	$(VENV)/bin/python $(pytest) -m 'not slow' $(ARGS)

test-quick: $(VENV)/extra-dev.stamp $(KERNELS)
	$(VENV)/bin/python $(pytest) -m 'not ray and not slow' $(ARGS)

test-slow: $(VENV)/extra-dev.stamp $(KERNELS)
	$(VENV)/bin/python $(pytest) -m slow $(ARGS)

test-benchmarks: $(VENV)/extra-dev.stamp $(KERNELS)
	$(VENV)/bin/python -m pytest tests/benchmarks $(ARGS)

lint: $(VENV)/extra-dev.stamp
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

docs: $(VENV)/extra-docs.stamp
	$(VENV)/bin/python -m mkdocs build --strict $(ARGS)

benchmark: $(VENV)/extra-dev.stamp $(KERNELS)
	$(VENV)/bin/python -m benchmarks $(ARGS)

test-ipu-stack: $(IPU_VENV)/raykg.stamp $(KERNELS)
	$(IPU_VENV)/bin/python $(pytest) --ignore=tests/examples $(ARGS)

install: $(VENV)/extra-dev.stamp

install-ipu-stack: $(IPU_VENV)/raykg.stamp

$(VENV)/raykg.stamp: pyproject.toml constraints.txt
	"$(PYTHON)" -m venv --clear $(VENV)
	@$(pip) install --quiet 'pip>=21.3' # the first that can install pyproject.toml for editing
	@echo "Installing raykg and its dependencies, which can take a few minutes."
	@$(call install,.)
	@touch $@

$(VENV)/extra-%.stamp: $(VENV)/raykg.stamp
	@echo "Installing the $* extra."
	@$(call install,.[$*])
	@touch $@

$(IPU_VENV)/raykg.stamp: pyproject.toml constraints-ipu.txt
	@$(call is_python,$(PYTHON38),3.8) || { echo "$(PYTHON38) is not Python 3.8; pass PYTHON38=path" >&2; exit 1; }
	"$(PYTHON38)" -m venv --clear $(IPU_VENV)
	@$(IPU_VENV)/bin/python -m pip install --quiet 'pip>=21.3'
	$(IPU_VENV)/bin/python -m pip install --quiet --constraint constraints-ipu.txt --editable '.[test]'
	@touch $@

# Numba's cache notices an edit to a kernel's own file, but not one to a function that it calls in another.
$(KERNELS): $(shell find raykg/kernels raykg/padded -name '*.py')
	@find raykg benchmarks -name '*.nb[ic]' -delete
	@mkdir -p $(@D) && touch $@
