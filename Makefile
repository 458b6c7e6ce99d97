PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test bench gpu

demo: .venv/installed
	$(BIN)/tokenway prepare examples/chats.jsonl --out build/demo --tokenizer $(MODEL) --overwrite
	$(BIN)/tokenway show build/demo 0
	$(BIN)/python examples/load_batches.py build/demo
	$(BIN)/tokenway generate $(MODEL) "What is the capital of France?" --temperature 0

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/installed
	$(BIN)/python -c "import sys, torch, triton; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA GPU.')"
	TRITON_INTERPRET=0 $(BIN)/pytest tests/sampling/backends/triton/test_gpu_kernels.py tests/sampling/backends/triton/test_token_logprobs.py tests/sampling/backends/reference tests/sampling/backends/torch
	TRITON_INTERPRET=0 $(BIN)/python -m benchmarks gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --only-binary :all: megatron-core==0.16.1  # A peer; its own needs are for GPUs.
	touch $@
