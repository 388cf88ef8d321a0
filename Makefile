PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test bench lint install

# Each run gets a folder of its own, so that none overwrites another.
demo: $(INSTALLED)
	$(BIN)/diffpillars demo --out out/demo-$$(date +%Y%m%d-%H%M%S)

test: $(INSTALLED)
	$(BIN)/pytest

bench: $(INSTALLED)
	$(BIN)/pytest benchmarks

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc -type f | xargs $(BIN)/clang-format --dry-run --Werror

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Building against the environment's own torch saves installing a second one just for the build.
$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/*/*) | $(BIN)/pip
	$(BIN)/pip install "setuptools>=77" "torch>=2.10" torchvision numpy ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --no-build-isolation -e ".[test,lint]"
	touch $@
