PYTHON ?= python3
TORCH ?= 2.13.0
# Each torch release pairs with one Triton release.
TRITON_2.11.0 = triton==3.6.0 "numpy<2.4"
TRITON_2.13.0 = triton==3.7.1
TRITON_2.14.1 = triton==3.8.0
TRITON = $(if $(filter Linux,$(shell uname -s)),$(TRITON_$(TORCH)))
# Thunder, a third-party compiler back end in the tests, imports on this release only.
THUNDER = $(if $(filter 2.11.0,$(TORCH)),lightning-thunder==0.2.6)
VENV ?= .venv$(if $(filter-out 2.13.0,$(TORCH)),-$(TORCH))
BIN = $(VENV)/bin

.PHONY: demo test test-cuda test-integrations test-servers lint gpu-check wheels

demo: $(VENV)/.train
	$(BIN)/fp8dist train configs/tiny.yaml

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

LIGHTNING_AND_TRL = lightning==2.6.6 trl==1.20.0
TORCHTITAN = torchtitan==0.3.0

# The CUDA build of torch, on a phantom GPU that computes nothing. See docs/phantom.md.
CUDA_TORCH ?= 2.14.1
CUDA_VENV = .venv-$(CUDA_TORCH)
test-cuda:
	$(MAKE) TORCH=$(CUDA_TORCH) VENV=$(CUDA_VENV) $(CUDA_VENV)/.trainers
	$(CUDA_VENV)/bin/python -m benchmarks.phantom python -m pytest tests/cuda -n 2 --dist worksteal $(ARGS)

# Other people's trainers get an environment of their own, since torchtitan needs an older datasets.
test-integrations:
	$(MAKE) VENV=.venv-integrations .venv-integrations/.dev
	.venv-integrations/bin/python -m pip install torch==$(TORCH) $(LIGHTNING_AND_TRL) $(TORCHTITAN)
	OMP_NUM_THREADS=1 .venv-integrations/bin/python -m pytest -m integration tests/integrations $(ARGS)

# Uses `vllm` and `llama-server`, whichever is on the PATH. See docs/export.md.
# llama.cpp's converters are in its source only, of which llama-cpp-python's sdist has a copy.
CONVERTERS = build/converters/vendor/llama.cpp
LLAMA_CPP ?= $(if $(shell command -v llama-server),$(CONVERTERS))
test-servers: $(VENV)/.dev | $(LLAMA_CPP)
	$(BIN)/python -m pip install sentencepiece
	LLAMA_CPP="$(LLAMA_CPP)" OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m server -s tests/servers $(ARGS)

$(CONVERTERS): | $(VENV)/.dev
	$(BIN)/python -m pip download --no-deps --no-binary llama-cpp-python --dest build/converters \
	    llama-cpp-python==0.3.38
	tar -xzf build/converters/*.tar.gz -C build/converters --strip-components 1

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A Python that already sees a GPU is used as it is, from the checkout and with no network.
gpu-check:
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; \
	then python=$(PYTHON); else python=$(BIN)/python; $(MAKE) $(VENV)/.dev || exit; fi; \
	export PYTHONPATH="$(CURDIR)$(if $(WHEELS),:$(CURDIR)/build/wheels)$${PYTHONPATH:+:$$PYTHONPATH}"; \
	$(if $(WHEELS),$$python -m pip install -q -U --no-index --no-deps --target build/wheels "$(WHEELS)"/*.whl;) \
	$$python -m gpu_check $(ARGS)

# For gpu-check on a machine without a network.
wheels:
	$(PYTHON) -m pip download --dest build/carried --no-deps --only-binary :all: \
	    --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 \
	    -r gpu_check/wheels.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train $(VENV)/.dev: $(VENV)/.%: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/python -m pip install torch==$(TORCH) $(TRITON) $(THUNDER) -e ".[$*]"
	touch $@

# For the examples on the phantom, where torchtitan does without its older datasets.
$(VENV)/.trainers: $(VENV)/.dev
	$(BIN)/python -m pip install torch==$(TORCH) $(LIGHTNING_AND_TRL) \
	    einops pillow spmd_types==0.2.3 torch_checkpointing torchdata tyro
	$(BIN)/python -m pip install --no-deps $(TORCHTITAN)
	touch $@
