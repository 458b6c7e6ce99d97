PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# One path from files to batches and from logits to tokens, with no real model, trainer, server or GPU interpreter.
QUICK := tests/rows tests/store/foreign tests/views tests/batching/collate tests/jobs/convert tests/jobs/inspect \
	tests/text/chat/test_chat.py tests/sources/shapes/test_public.py tests/sampling/test_meanings.py \
	tests/sampling/processors tests/sampling/token_logprobs

.PHONY: demo docs quick test bench gpu

demo: .venv/installed
	$(BIN)/tokenway prepare examples/chats.jsonl --out build/demo --tokenizer $(MODEL) --overwrite
	$(BIN)/tokenway show build/demo 0
	$(BIN)/python examples/load_batches.py build/demo
	$(BIN)/tokenway generate $(MODEL) "What is the capital of France?" --temperature 0

docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

quick: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) --exitfirst $(QUICK)

test: .venv/installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src  # For the tests' many processes, even where Python is told to write no bytecode.
	$(PYTEST)
	$(BIN)/python -m scripts.kernel_signatures --check

bench: .venv/installed build/peers/installed
	PYTHONPATH=$(CURDIR)/build/peers $(BIN)/python -m benchmarks $(ONLY)

gpu: .venv/installed
	$(BIN)/python -c "import sys, torch, triton; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA GPU.')"
	TRITON_INTERPRET=0 $(BIN)/pytest tests/sampling/backends/triton/test_gpu_kernels.py tests/sampling/backends/triton/test_token_logprobs.py tests/sampling/backends/reference tests/sampling/backends/torch
	TRITON_INTERPRET=0 $(BIN)/python -m benchmarks gpu

# Apart from .venv, and without their own pins, which contradict ours and each other's.
build/peers/installed: benchmarks/peers.txt .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/peers --requirement $<
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --only-binary :all: megatron-core==0.16.1 lm_eval==0.4.13  # Peers, without what they need for GPUs and metrics.
	touch $@
