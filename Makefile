# Every target sets up .venv first. ARGS goes to the target's command: make bench ARGS="mlp gru".
# Another Python needs its own environment: make test PYTHON=python3.14 VENV=.venv-3.14.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: test quick-tests test-long test-browser test-cubins test-processors test-arm test-gpu
.PHONY: hardware-report cubins gpu-counts digest lint demo bench jobs conformance fuzz sanitize operators

# Two workers share the cores, so neither's idle threads may spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal
QUICK := -m "not (long or browser or cubins or arm or other_width)"

# mypy keeps only one core busy, so it runs beside the tests.
test: $(INSTALLED)
	$(MAKE) --no-print-directory -j 2 lint quick-tests

quick-tests: $(INSTALLED)
	$(PYTEST) $(QUICK) $(ARGS)

test-long: $(INSTALLED)
	$(PYTEST) -m long $(ARGS)

test-browser: $(INSTALLED)
	$(BIN)/pytest -m browser tests/report/test_report.py $(ARGS)

test-cubins: $(INSTALLED)
	$(BIN)/pytest -m cubins tests/targets/cuda/test_cubins.py $(ARGS)

# Each is the vector bits, the KiB of L1 and of L2, the threads and, if given, eager's instructions.
PROCESSORS ?= 128,32,256,1,default 256,64,2048,8 512,48,1280,2
KERNEL_TESTS ?= tests/targets/cpu tests/lowering tests/runtime/test_memory.py \
	tests/runtime/test_tuning.py tests/frontend/test_dynamic.py tests/test_random_programs.py

test-processors: $(INSTALLED)
	@status=0; for processor in $(PROCESSORS); do \
		set -- $$(echo $$processor | tr , ' '); \
		echo "$$1 bits, $$2 KiB of L1, $$3 KiB of L2, $$4 threads"; \
		env TORCHWEFT_VECTOR_BITS=$$1 TORCHWEFT_L1_KB=$$2 TORCHWEFT_L2_KB=$$3 \
			OMP_NUM_THREADS=$$4 MKL_DYNAMIC=false $${5:+ATEN_CPU_CAPABILITY=$$5} \
			$(PYTEST) $(QUICK) $(KERNEL_TESTS) $(ARGS) || status=1; \
	done; exit $$status

# Debian has what it needs in gcc-aarch64-linux-gnu and qemu-user. ARM_CC and ARM_QEMU name others.
test-arm: $(INSTALLED)
	$(PYTEST) -m arm tests/targets/cpu/test_arm.py $(ARGS)

# It uses the Python at hand, whose PyTorch is a CUDA build, and so needs no network.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU')"
	PYTHONPATH=src $(PYTHON) -m pytest tests/targets/cuda $(ARGS)

# It too prefers the Python at hand, and takes .venv only if that one has no PyTorch.
hardware-report:
	python=$(PYTHON); $$python -c "import torch" 2>/dev/null || \
		{ $(MAKE) $(INSTALLED) && python=$(BIN)/python; } && \
	$$python benchmarks/hardware_report.py $(ARGS)

cubins: $(INSTALLED)
	$(BIN)/python tools/cubins.py $(ARGS)

gpu-counts: $(INSTALLED)
	$(BIN)/python tools/gpu_counts.py $(ARGS)

digest: $(INSTALLED)
	$(BIN)/python tools/digest.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	$(BIN)/python examples/finetune.py $(ARGS)

# The race writes no bytecode, and no start time should include compiling Python.
bench: $(INSTALLED)
	-$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib src
	$(BIN)/python benchmarks/race.py $(ARGS)

# Only this target installs the jobs' libraries. No run's time should include compiling Python.
jobs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0 -e ".[jobs]"
	-$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib src
	$(BIN)/python benchmarks/run_jobs.py $(ARGS)

conformance: $(INSTALLED)
	$(BIN)/python tools/conformance.py $(ARGS)

fuzz: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m programs --count 1000 $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m programs.steps --count 2000 $(ARGS) $(STEP_ARGS)
	PYTHONPATH=tests $(BIN)/python -m programs.masked --count 200 $(ARGS)

# Kernels form addresses for lanes they never touch, and cast out-of-range floats as eager does.
SANITIZERS := -g -fsanitize=address,undefined -fno-sanitize=pointer-overflow,float-cast-overflow \
	-fno-sanitize-recover=all

# ASan must load before Python, and finds PyTorch's exception machinery only if that loads with it.
sanitize: $(INSTALLED)
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	preload="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" && \
	TORCHWEFT_CACHE_DIR="$$cache" CC="$(CC) $(SANITIZERS)" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$preload" PYTHONPATH=tests $(BIN)/python -m programs --count 200 $(ARGS)

operators: $(INSTALLED)
	$(BIN)/python tools/operator_table.py $(ARGS)

# PyTorch goes first, at the version we test with; left to itself, pip would take the newest.
# A recent pip resolves the rest in far less time than the one that comes with Python.
# Most installed modules are never imported, so Python compiles them as it meets them. The core
# that pip leaves idle compiles PyTorch's, which every process needs.
unexport PYTHONDONTWRITEBYTECODE
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile "pip>=25.2"
	$(BIN)/python -m pip install --no-compile torch==2.13.0
	$(BIN)/python -m compileall -qq $(addprefix $(VENV)/lib/*/site-packages/,torch sympy) & \
	$(BIN)/python -m pip install --no-compile -e ".[dev]"; status=$$?; kill $$! 2>/dev/null; exit $$status
	touch $@
