PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml $(wildcard setup.py src/feedline/*/kernel/*.[ch])

.PHONY: demo test test-core test-slow pytest install-dev test-install servers lint fuzz soak docs reference
.PHONY: bench bench-dataloader bench-draft bench-files bench-language bench-scaling bench-service bench-speech bench-storage bench-archives bench-sources bench-tokenizing bench-tools bench-video bench-workers

demo: $(VENV)/.installed
	$(BIN)/feedline demo $(if $(DATA),"$(DATA)")

# The two installs run side by side, and then so do lint and the tests.
test:
	@$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

# tests/conftest.py makes the groups, and puts the slow ones first.
pytest: install-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder -m "not slow"

test-slow: install-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m slow

install-dev: $(VENV)/.installed-dev servers

test-core: $(VENV)/.installed-test
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadgroup @tests/core.txt

test-install: $(VENV)/.installed-dev
	PYTHON=$(PYTHON) tests/install.sh $(BIN)/python

# SeaweedFS stands in for S3. Tests that need a server which is absent are skipped, except in CI.
servers:
	@if ! command -v weed >/dev/null && [ ! -x .servers/bin/weed ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.servers" --channel conda-forge seaweedfs \
		|| echo "SeaweedFS could not be installed, so S3 cannot be tested."; \
	fi

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

reference: $(VENV)/.installed-dev
	$(BIN)/python tests/project/test_interface.py
	$(BIN)/python tests/project/test_reference.py

bench: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/compare.py $(if $(DATA),--images "$(DATA)") $(ARGS)

bench-dataloader: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/dataloader.py "$(DATA)" $(ARGS)

bench-draft: $(VENV)/.installed
	$(BIN)/python benchmarks/draft.py "$(DATA)"

bench-language: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/language.py $(ARGS)

bench-files: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/many_files.py $(ARGS)

bench-scaling: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-service: $(VENV)/.installed
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/schedules.py
	$(BIN)/python benchmarks/service.py

bench-workers: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/workers.py

bench-speech: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/speech.py $(ARGS)

bench-video: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/video.py $(ARGS)

bench-storage: $(VENV)/.installed
	$(BIN)/python benchmarks/storage.py $(if $(DATA),--images "$(DATA)") $(ARGS)

bench-archives: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/archives.py $(if $(DATA),--images "$(DATA)") $(ARGS)

bench-sources: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/sources.py $(ARGS)

bench-tokenizing: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/tokenizing.py $(ARGS)

bench-tools: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/broadcast.py $(if $(DATA),--images "$(DATA)")
	$(BIN)/python benchmarks/profiling.py $(if $(DATA),--images "$(DATA)")

fuzz: $(VENV)/.installed-dev
	$(BIN)/python fuzz/run.py $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python benchmarks/soak.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-docs $(VENV)/.installed-test: $(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.installed

# uv unpacks the frameworks in a third of pip's time. It is told where pip would look for them.
PIP_SETTING = $(shell $(BIN)/pip config get global.$(1) 2>/dev/null)
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --index-strategy unsafe-best-match \
	$(addprefix --index-url ,$(or $(PIP_INDEX_URL),$(call PIP_SETTING,index-url))) \
	$(addprefix --extra-index-url ,$(or $(PIP_EXTRA_INDEX_URL),$(call PIP_SETTING,extra-index-url)))

# Among several indexes, uv may take a wheel that is not this platform's, such as soundfile's
# without its library. So pip chooses that one.
$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	@$(UV_INSTALL) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --force-reinstall soundfile tensorcom==0.1.0
	@touch $@ $(VENV)/.installed
