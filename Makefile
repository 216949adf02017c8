# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install demo test quick lint docs gpu-check

# Also fetches the quickstart's model, for offline compute nodes and for the tests, which are offline too.
install: $(READY)
	-$(BIN)/launch prepare recipe=quickstart

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/launch recipe=quickstart output_dir=$(DEMO)
	@echo
	@$(BIN)/launch sample $(DEMO) --compare --max-tokens 40 \
		"Good morning, could I have two large mochas to go?" "One small chai for here."

test: install
	$(BIN)/pytest -n 2 --dist loadfile --durations 15

quick: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run tests/support/slurm-cluster scripts/slurm/*.sh

docs: $(READY)
	$(BIN)/launch keys --markdown > docs/keys.md
	$(BIN)/python -m launcher.render.slurm > scripts/slurm/multinode.sh

DEVICE ?= cuda
gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check --device $(DEVICE)
