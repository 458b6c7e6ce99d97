PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test bench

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
	$(BIN)/pytest

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
