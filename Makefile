PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint install

run: $(INSTALLED)
	@exec $(BIN)/chatplate serve --port $(PORT) --example HuggingFaceTB/SmolLM2-135M-Instruct

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Chatplate needs Python 3.15 or later. Name one with PYTHON=.")'
	$(PYTHON) -m venv .venv
	@echo "Installing Chatplate and its dependencies into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[worker,bitsandbytes,compressed-tensors,parquet,postgres,redis,dev]'
	touch $@
