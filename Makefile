PYTHON ?= python3
TORCH ?= 2.13.0
# Each torch release pairs with one Triton release.
TRITON_2.11.0 = triton==3.6.0 "numpy<2.4"
TRITON_2.13.0 = triton==3.7.1
TRITON_2.14.1 = triton==3.8.0
TRITON = $(if $(filter Linux,$(shell uname -s)),$(TRITON_$(TORCH)))
VENV ?= .venv$(if $(filter-out 2.13.0,$(TORCH)),-$(TORCH))
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.train
	$(BIN)/fp8dist train configs/tiny.yaml

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train $(VENV)/.dev: $(VENV)/.%: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/python -m pip install torch==$(TORCH) $(TRITON) -e ".[$*]"
	touch $@
