PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Without cached bytecode, every process that a test starts would compile torch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-native test-null-gpu test-slow test-outside gpu gpu-bundle bench bench-small bench-host sanitize rivals lint site install dist

# Each run gets a folder of its own, so that none overwrites another.
demo: $(INSTALLED)
	$(BIN)/diffpillars demo --out out/demo-$$(date +%Y%m%d-%H%M%S)

# Most tests use one core, so two run at a time. tests/conftest.py groups and orders them.
PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder
# glibc keeps freed tensors' memory, since faulting it in anew is slow in a virtual machine.
KEEP := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=2147483647
MARKS := not slow
PYTEST = -m pytest --benchmark-disable -m "$(MARKS)"
test: $(INSTALLED)
	$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync test-native test-null-gpu

test-native: $(INSTALLED)
	$(KEEP) OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(PARALLEL)

# It takes one process, since two would compile the same Triton kernels side by side.
test-null-gpu: $(INSTALLED)
	$(KEEP) OMP_NUM_THREADS=1 $(BIN)/python -m tests.null_gpu --if-possible --values -- $(PYTEST) tests/cuda

test-slow: $(INSTALLED)
	$(MAKE) --no-print-directory test-native MARKS=slow

test-outside: test-outside-mmcv1 test-outside-mmcv2

test-outside-%: $(INSTALLED)
	$(BIN)/python -m tests.outside $*

# With a bundle and no .venv, this uses $(PYTHON)'s own packages and installs nothing into it.
OFFLINE := $(if $(wildcard $(BIN)/python),,$(wildcard gpu-bundle))
gpu: $(if $(OFFLINE),,$(INSTALLED))
	$(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m tools.gpu_run $(STEPS) \
		$(if $(OUT),--out "$(OUT)") $(if $(ARCHIVE),--archive "$(ARCHIVE)") \
		$(if $(LIMIT),--seconds $(LIMIT)) $(if $(BUILD),--build) $(if $(REHEARSE),--rehearse)

gpu-bundle: $(INSTALLED)
	$(BIN)/python -m tools.gpu_bundle $(PACKAGES) $(if $(FOR_PYTHON),--python $(FOR_PYTHON))

sanitize:
	$(MAKE) gpu STEPS="racecheck sanitizer"

bench: $(INSTALLED)
	$(BIN)/python -m pytest benchmarks --all

# Runs each benchmark once at a small size, and checks that its contenders agree. It times nothing.
bench-small: $(INSTALLED)
	BENCHMARKS_SMALL=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest benchmarks --all -n 2 -q
	BENCHMARKS_SMALL=1 $(BIN)/python -m tests.null_gpu --if-possible -- -m pytest benchmarks -q

bench-host: $(INSTALLED)
	$(BIN)/python -m tests.null_gpu -- -m pytest benchmarks

rivals: $(INSTALLED)
	$(BIN)/pip install numba
	$(BIN)/python -m benchmarks.rival_wheels
	PATH="$(abspath $(BIN)):$$PATH" python -m benchmarks.mmcv_ops

# Checks the studio's JavaScript and CSS. Node's npx fetches it once.
BIOME := npx --yes @biomejs/biome@2.6.12
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc tests/null_gpu -name '*.[ch]*' -not -name '*.pyc' -type f | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIOME) ci --error-on-warnings

site: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

install: $(INSTALLED)

# The wheel is built from the sdist, so that proves both.
dist: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" python -m build --no-isolation

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Building against the environment's own torch saves installing a second one just for the build.
$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/*/*) | $(BIN)/pip
	$(BIN)/pip install --no-compile "setuptools>=77" "torch>=2.10" torchvision numpy ninja pybind11
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --no-compile --no-build-isolation -e ".[test,lint,docs]"
	$(BIN)/python -m compileall -qq -j 0 .venv || true  # some packages ship files that do not compile
	touch $@
