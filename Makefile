PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install

# NVIDIA drivers from 580 on run CUDA 13. Empty where there is no driver.
DRIVER_EXTRA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk 'NR == 1 && /^[0-9]/ { print ($$1 + 0 >= 580 ? "cuda13" : "cuda12") }')
# The tests compile every kernel, which takes a CUDA extra but no GPU.
TEST_EXTRA := $(or $(DRIVER_EXTRA),$(if $(filter Linux,$(shell uname)),cuda13))
CUDA_SOURCES := $(shell find benchmarks engine tests -name '*.cu' -o -name '*.cuh')
# For the dashboard's scripts. It does not come from pip, so it may be missing.
WEB := server/convforge_server/web
BIOME := $(or $(shell command -v biome),@echo Skipped because it is not installed: biome)

.PHONY: demo test pytest lint format

demo: .venv/demo-installed
	$(BIN)/convforge train digits --local

test: lint pytest

pytest: .venv/test-installed
	$(BIN)/pytest

lint: .venv/test-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CUDA_SOURCES)
	$(BIOME) ci --error-on-warnings $(WEB)
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: .venv/test-installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CUDA_SOURCES)
	$(BIOME) format --write $(WEB)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".[server$(DRIVER_EXTRA:%=,%)]"
	@touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".[server,postgres,s3,dev$(TEST_EXTRA:%=,%)]"
	@touch $@
