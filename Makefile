PYTHON ?= python3
TORCH := torch==2.13.0
ZOO := torch==2.14.1 torchvision==0.29.1 timm transformers diffusers torch-pruning pytest hypothesis
BIN := .venv/bin
# These compile kernels, start other processes or run whole frameworks.
SLOW := $(addprefix tests/,accelerator compression distributed examples inference integrations kernels oneshot units)

.PHONY: demo test test-slow zoo lint docs install-check gpu-check

demo: .venv/examples.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q $(addprefix --ignore=,$(SLOW))

test-slow: .venv/dev.installed
	$(BIN)/python -m pytest -q $(wildcard $(SLOW))

zoo: .venv-zoo/installed
	MASKGRAD_ZOO=1 .venv-zoo/bin/python -m pytest -q tests/units/test_zoo.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

gpu-check: .venv/check.installed
	$(BIN)/python scripts/gpu_check.py

install-check: | $(BIN)/python
	$(BIN)/python scripts/check_install.py "$(TORCH)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that the demo does not wait for the test tools.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@

# The zoo has an environment of its own, since each torchvision needs one release of torch.
.venv-zoo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-zoo
	.venv-zoo/bin/python -m pip install --quiet $(ZOO) --editable .
	touch $@
