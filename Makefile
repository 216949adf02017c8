# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := .venv-oldest
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

# The build of torch: auto, cu126, cu128, cu130 or cpu. One that is named is installed, and then remembered.
REMEMBERED := $(or $(shell cat $(READY) 2>/dev/null),auto)
TORCH ?= $(REMEMBERED)
ifneq ($(TORCH),$(REMEMBERED))
.PHONY: $(READY)
endif

.PHONY: install demo test sweep quick lint docs gpu-check oldest-check

# Also fetches the quickstart's model, for offline compute nodes and for the tests, which are offline too.
install: $(READY)
	-$(BIN)/launch prepare recipe=quickstart

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	grep -v '^torch==' constraints.txt > .venv/constraints.txt
	build=$$(PYTHONPATH=src $(BIN)/python -m launcher.hardware.torch_builds $(TORCH)) && $(BIN)/pip install --quiet $$build
	$(BIN)/pip install --quiet -c .venv/constraints.txt -e '.[dev]'
	echo $(TORCH) > $@

demo: $(READY)
	$(BIN)/launch recipe=quickstart output_dir=$(DEMO)
	@echo
	@$(BIN)/launch sample $(DEMO) --compare --max-tokens 40 \
		"Good morning, could I have two large mochas to go?" "One small chai for here."

test: install
	$(BIN)/python -m compileall -q src  # where Python may not keep bytecode, each of hundreds of processes would compile it
	$(BIN)/pytest -n 2 --dist loadfile --durations 15

sweep:
	LAUNCH_TEST_SWEEP=1 $(MAKE) test

quick: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run tests/support/*-cluster scripts/slurm/*.sh

docs: $(READY)
	$(BIN)/launch keys --markdown > docs/keys.md
	$(BIN)/python -m launcher.schedulers.slurm.script > scripts/slurm/multinode.sh

# Installs nothing, so that it works offline: it uses .venv if there is one, and otherwise what $(PYTHON) has.
DEVICE ?= cuda
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m launcher check --device $(DEVICE) --report gpu-check.md $(PARTS)

# The check's CPU mode on the oldest versions that pyproject.toml admits, with torch's CUDA build.
oldest-check: $(OLDEST)/.ready
	$(OLDEST)/bin/python -c 'import torch; assert torch.version.cuda, "this is not a CUDA build of torch"'
	$(OLDEST)/bin/python -m launcher check --device cpu --report oldest-check.md $(PARTS)

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --compile-bytecode --resolution lowest-direct -e .
	touch $@
