PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-browser lint docs bench test-peers gpu-check gpu-compile

demo: $(VENV)/installed
	$(BIN)/sennit train --out runs/demo --overwrite

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/peers -m 'not slow'

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/peers -m slow

# The report, in Chromium from PATH, or in the browser that SENNIT_CHROMIUM names.
test-browser: $(VENV)/installed-browser
	$(BIN)/pytest -q tests/browser

# Against the real PyTorch, transformers, SAELens and sparsify. It downloads a model.
test-peers: $(VENV)/installed-peers
	$(BIN)/python -c 'import torch, transformers, sae_lens, sparsify'
	$(BIN)/pytest -q tests/peers

# This installs nothing, so that it needs no network. First: pip install '.[test,cuda]'
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(OPTIONS)

# Compiles for an H100, and needs none. The CUDA libraries take 5 GB, so they have an environment of their own.
gpu-compile:
	$(MAKE) VENV=$(VENV)-cuda $(VENV)-cuda/installed-cuda
	$(VENV)-cuda/bin/python -m benchmarks.gpu_compile $(OPTIONS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed-bench
	for suite in step sweep flat conv sparse learning autoencoders restoration tables encoders defaults scale; do $(BIN)/python -m benchmarks $$suite || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip would byte-compile on one core, the packages' own tests included. A file that does not compile is no error.
define install
	$(BIN)/python -m pip install --quiet --no-compile --editable '$(1)'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib src || true
endef

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(call install,.)
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(call install,.[$*])
	touch $@
