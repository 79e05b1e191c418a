PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .transformers-oldest
SPECULATORS := .speculators
CALLERS := .venv-callers
DEMO := .venv-demo
# PyPI's torch for Linux brings gigabytes of CUDA libraries, which only an NVIDIA GPU can use.
CPU_TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null),,--extra-index-url https://download.pytorch.org/whl/cpu)
DEMO_DEVICE ?= $$($(DEMO)/bin/python -c "import torch; print('cuda:0' if torch.cuda.is_available() else 'cpu')")
# Toy models gain nothing from threads, and spinning ones would slow the other test process.
IN_PARALLEL := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
SEEDS ?= 0 2000

.PHONY: demo test test-oldest test-speculators test-callers test-aarch64 sweep scenarios

# Never on an Apple GPU: without a CUDA graph this draft has too many layers to pay.
demo: $(DEMO)/.ready
	$(DEMO)/bin/hf-specsample generate --target HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct --device-map $(DEMO_DEVICE) --max-new-tokens 96 --compare \
		"Write a Python function that checks whether a number is prime."

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(IN_PARALLEL) $(BIN)/pytest -q --numprocesses=2 --dist=loadfile

# The tests again, on the oldest supported transformers.
test-oldest: $(READY) $(OLDEST)
	$(IN_PARALLEL) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/$(OLDEST) \
		$(BIN)/pytest -q -p xdist --numprocesses=2 --dist=loadfile

# The kernels on an emulated 64-bit ARM. It needs qemu-user.
test-aarch64: $(READY)
	PYTHON=$(BIN)/python tests/kernels/aarch64.sh build/aarch64

# EAGLE-3 against the speculators package, which needs an older transformers. -p fails where a test would skip.
test-speculators: $(READY) $(OLDEST) $(SPECULATORS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/$(SPECULATORS):$(CURDIR)/$(OLDEST) \
		$(BIN)/python -m pytest -q -p speculators tests/drafters/heads/test_against_speculators.py

# lm-evaluation-harness and TRL on a model with an attached draft. Downloads 1 GB of models.
test-callers: $(CALLERS)/.ready
	$(CALLERS)/bin/python -c "import lm_eval, trl"  # or their tests would be skipped
	$(CALLERS)/bin/python -m pytest -q tests/callers

# Every causal-LM architecture against plain generate; rewrites the table in docs/compatibility.md.
# A run that was stopped, or found a fault, resumes from its journal. KINDS="llama mamba" judges only those, anew.
sweep: $(READY)
	mkdir -p build
	$(BIN)/python -m tests.sweep --journal build/sweep.jsonl --page docs/compatibility.md $(KINDS)
	$(if $(KINDS),,rm build/sweep.jsonl)

# Random mixes of features against plain generate. SEEDS="FIRST END" chooses them.
scenarios: $(READY)
	$(BIN)/python -m tests.scenarios $(SEEDS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

$(DEMO)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -c constraints.txt $(CPU_TORCH) --no-deps torch
	$(DEMO)/bin/pip install -q -c constraints.txt -e ".[cpu]"
	touch $@

$(OLDEST): | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ "transformers==5.17.0"
	$(BIN)/pip install -q --target $@ "huggingface-hub<2"

# What it needs besides is in the dev extra, or serves only its training.
$(SPECULATORS): | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ "speculators==0.9.0" "hs-connectors==0.9.0" loguru pydantic-settings python-dotenv

# An environment of its own that also sees .venv's packages, so that torch is not installed twice.
$(CALLERS)/.ready: | $(READY)
	$(BIN)/python -m venv $(CALLERS)
	echo $(CURDIR)/.venv/lib/python*/site-packages > "$$(echo $(CALLERS)/lib/python*/site-packages)/shared.pth"
	$(CALLERS)/bin/pip install -q -c constraints.txt "lm_eval==0.4.13" "trl==1.20.0"
	touch $@
