PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test gpu bench sanitize rivals lint install dist

# Each run gets a folder of its own, so that none overwrites another.
demo: $(INSTALLED)
	$(BIN)/diffpillars demo --out out/demo-$$(date +%Y%m%d-%H%M%S)

# Most tests use one core, so two run at a time. Those that take gigabytes share one worker.
PARALLEL := -n 2 --dist loadgroup --benchmark-disable
# glibc keeps freed tensors' memory, since faulting it in anew is slow in a virtual machine.
KEEP := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=2147483647
MARKS := not slow
test: $(INSTALLED)
	$(KEEP) OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) -m "$(MARKS)"

gpu: $(INSTALLED)
	$(BIN)/python -m tools.gpu_report

bench: $(INSTALLED)
	$(BIN)/python -m pytest benchmarks

# Without torch's caching allocator, each tensor is an allocation whose bounds the tools know.
# The race and barrier checks are slow, so they look at namespace dp alone.
OURS := --kernel-name kns=2dp
SANITIZED := test_batched_is_the_reference or test_thousands or values_and_gradients or test_raster or test_trace
sanitize: $(INSTALLED)
	$(BIN)/python -c "import dp_kernels, sys; sys.exit(dp_kernels.gpu_obstacle())"
	for tool in memcheck initcheck "racecheck $(OURS)" "synccheck $(OURS)"; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python -m pytest -q tests/kernels -m gpu -k "$(SANITIZED)" || exit 1; \
	done

rivals: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" python -m benchmarks.mmcv_ops

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc -type f | xargs $(BIN)/clang-format --dry-run --Werror

install: $(INSTALLED)

# The wheel is built from the sdist, so that proves both.
dist: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" python -m build --no-isolation

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Building against the environment's own torch saves installing a second one just for the build.
$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/*/*) | $(BIN)/pip
	$(BIN)/pip install --no-compile "setuptools>=77" "torch>=2.10" torchvision numpy ninja pybind11
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --no-compile --no-build-isolation -e ".[test,lint]"
	touch $@
