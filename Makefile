PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin

.PHONY: bench gpu opdb kills long programs signals train test lint stress zoo

train: .venv/.base
	$(BIN)/shardmesh train $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not cuda and not long" $(ARGS)
	$(BIN)/pytest -n 2 --dist loadfile -m cuda -rfEs $(ARGS)

long: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m long $(ARGS)

GPU_STEP := $(BIN)/python -m benchmarks.training --device cuda --tokens 4096

gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU: make test emulates one')"
	$(BIN)/pytest -n 4 --dist loadfile -m cuda -rfEs $(ARGS)
	$(GPU_STEP) --contenders compute fsdp2 fsdp2-keep shardmesh
	$(GPU_STEP) --contenders fsdp2 shardmesh --memory

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

kills: .venv/.dev
	$(BIN)/python -m tests.checkpoint.kills $(ARGS)

programs: .venv/.dev
	$(BIN)/python -m tests.parallel.programs $(ARGS)

signals: .venv/.dev
	$(BIN)/python -m tests.checkpoint.signals $(ARGS)

opdb: .venv/.dev
	$(BIN)/python -m tests.tensor.opdb $(ARGS)

stress: .venv/.base
	$(BIN)/python -m benchmarks.stress $(ARGS)

zoo: .venv/.dev
	$(BIN)/python -m tests.zoo $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch is installed first and alone, so that no other package chooses its version.
.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qq torch==$(TORCH)
	$(BIN)/pip install -qq -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/pip install -qq -e ".[$*]"
	touch $@
