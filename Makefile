PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# An active conda environment that environment.yml made from this clone takes the place of .venv.
ifdef CONDA_PREFIX
ifneq ($(shell grep -lsxF '$(CURDIR)/src' '$(CONDA_PREFIX)'/lib/python*/site-packages/*milepost.pth),)
BIN := $(CONDA_PREFIX)/bin
READY :=
endif
endif

.PHONY: setup demo docs notebooks test check-wheel soak gpu-check bench lint services

setup: $(READY)

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python experiments/dmd2.py with cfg name=demo-dmd2
	$(BIN)/python experiments/consistency.py with cfg name=demo-consistency
	mkdir -p demo
	$(BIN)/milepost sample demo-dmd2 --out demo/dmd2-samples.png
	$(BIN)/milepost sample demo-consistency --out demo/consistency-samples.png
	$(BIN)/milepost plot demo-dmd2 demo-consistency --out demo/curves.png \
		-m loss/vsd_loss -m loss/fake_score_loss -m loss/gan_loss_disc -m loss/unweighted_loss -m 'eval/*' \
		-m ema/ema_beta -m ct_schedule/stage -m grad_norm/net
	$(BIN)/milepost report demo-dmd2 demo-consistency --out demo/report.html

# The manual as a site, in site/. A broken link or anchor fails it.
docs: setup
	$(BIN)/mkdocs build --strict

# The notebooks are stored with their outputs, for those who only read them.
notebooks: setup
	$(BIN)/python -m tests.support.notebooks

# Apart from .venv, and without torchvision: where that does not fit torch, it would break transformers and lightning.
.tools/fidelity/.ready: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .tools/fidelity 'torch-fidelity>=0.4,<0.5'
	touch $@

# The tests that need a program which could not be installed are skipped, and pytest says why.
services:
	@sh tests/install-services.sh

# One process more than two cores need, since many tests wait for a server. They start Python hundreds of times, which
# must not compile the package anew each time, as it would in the many containers that forbid caching bytecode.
test: setup services .tools/fidelity/.ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 3 --dist worksteal

# The tutorial mostly waits, so its two installations and the other checks go side by side.
check-wheel: setup
	$(BIN)/python -m pytest -m wheel --numprocesses 3 tests/installation/test_wheel.py

soak: setup services .tools/fidelity/.ready
	$(BIN)/python -m pytest -m soak --capture no

# It installs nothing, and so takes .venv only if that is there. `make gpu-check PYTHON=…` names another Python.
gpu-check: PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/src
gpu-check:
	@$(PYTHON) -c 'import torch; raise SystemExit(0 if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU")'
	$(PYTHON) -m pytest tests/devices -m '' --numprocesses auto --maxprocesses 8 --dist worksteal; \
		status=$$?; $(PYTHON) -m benchmarks gpu && exit $$status

# The peers have an environment of their own. `make bench ONLY="saving reading"` runs a part.
.tools/bench/.ready: pyproject.toml constraints.txt benchmarks/peers.txt
	test -x .tools/bench/bin/python || $(PYTHON) -m venv .tools/bench
	.tools/bench/bin/python -m pip install --quiet --constraint constraints.txt --editable . --requirement benchmarks/peers.txt
	touch $@

bench: .tools/bench/.ready .tools/fidelity/.ready services
	@.tools/bench/bin/python -m benchmarks $(ONLY)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
