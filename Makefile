# Every target sets up .venv first. ARGS goes to the target's command: make bench ARGS="mlp gru".

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test test-gpu cubins lint demo bench conformance fuzz sanitize operators

# Two workers share the cores, so neither's idle threads may spin.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# It uses the Python at hand, whose PyTorch is a CUDA build, and so needs no network.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU')"
	PYTHONPATH=src $(PYTHON) -m pytest tests/gpu $(ARGS)

cubins: $(INSTALLED)
	$(BIN)/python tools/cubins.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	$(BIN)/python examples/finetune.py $(ARGS)

# The race writes no bytecode, and no start time should include compiling Python.
bench: $(INSTALLED)
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib src
	$(BIN)/python benchmarks/race.py $(ARGS)

conformance: $(INSTALLED)
	$(BIN)/python tools/conformance.py $(ARGS)

fuzz: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m programs --count 1000 $(ARGS)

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
# Most installed modules are never imported, so Python compiles them as it meets them.
unexport PYTHONDONTWRITEBYTECODE
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile torch==2.13.0
	$(BIN)/python -m pip install --no-compile -e ".[dev]"
	touch $@
