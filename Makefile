PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint drill benchmarks image deploy-drills

install: $(READY)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=/path/to/python")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/fmfl run

test: $(READY)
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

drill: $(READY)
	$(BIN)/python -m benchmarks.kill_drill

benchmarks: $(READY)
	$(BIN)/python -m benchmarks

# Where no registry can be reached: make image FMFL_BASE=local
image: $(READY)
	$(BIN)/fmfl deploy image

deploy-drills: image
	$(BIN)/python -m pytest tests/deploy/drills.py
