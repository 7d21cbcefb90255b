PYTHON ?= python3
BIN := .venv/bin
FORK := $(BIN)/vllm-fork

.PHONY: wheel test test-quick test-toolkit test-wheel test-engine test-long gate test-gate
.PHONY: lint lint-workflows types benchmark
.NOTPARALLEL:

wheel: .venv/toolkit
	@$(FORK) build

test: test-toolkit test-wheel gate test-gate

# The toolkit on a miniature upstream: no network, no torch.
test-toolkit: .venv/dev
	$(BIN)/pytest -n auto tests/toolkit

test-quick: .venv/dev
	$(BIN)/pytest -n auto -m "not slow" tests/toolkit

# The seeded properties with more seeds, and a kill at every step.
test-long: .venv/dev
	$(BIN)/pytest -n auto --long tests/toolkit/test_properties.py tests/toolkit/test_rebase_faults.py

# The real wheel, with real installers: no torch.
test-wheel: .venv/dev
	$(BIN)/pytest tests/wheel

# Upstream's tests on both wheels, and tests/engine on ours.
gate: .venv/toolkit
	$(FORK) gate

# Planted bad patches, which the gate must catch.
test-gate: .venv/dev
	$(BIN)/pytest tests/gate

# tests/engine alone.
test-engine: .venv/dev
	$(FORK) run --with pytest -- pytest tests/engine

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-workflows: .venv/dev
	actionlint
	$(BIN)/zizmor --offline --quiet --persona=pedantic .github/workflows

# What runs inside vLLM is checked against the patched vLLM, as `run` installs it.
types: .venv/dev
	$(BIN)/mypy tools/vllm_fork tools/rebase.py benchmarks
	$(FORK) run -- sh -c '$(BIN)/mypy --cache-dir .mypy_cache/engine \
		--python-executable "$$VIRTUAL_ENV/bin/python" patchset/overlay/vllm_gemlite tools/vllm_cpu_testbed'

benchmark: .venv/dev
	$(BIN)/python benchmarks/build_speed.py
	$(BIN)/python benchmarks/rebase_speed.py
	$(BIN)/python benchmarks/rebase_success.py

.venv/toolkit: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qq --editable .
	@$(BIN)/python -m compileall -q tools/vllm_fork
	@touch $@

.venv/dev: .venv/toolkit
	$(BIN)/pip install -qq --editable '.[dev]'
	@touch $@
