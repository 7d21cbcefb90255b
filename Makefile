PYTHON ?= python3
BIN := .venv/bin
FORK := $(BIN)/vllm-fork
PIP := $(BIN)/pip install -qq $(CONSTRAINTS:%=--constraint %)
ALL_PEERS := $(patsubst tests/peers/%.txt,.venv/peers/%,$(wildcard tests/peers/*.txt))
# Only the long tests and the benchmarks need these.
PEERS := $(filter-out $(addprefix .venv/peers/,bundle oldest_transformers pip routes sinq),$(ALL_PEERS))
ENGINE := PYTHONPATH=$(CURDIR)/tests/engine PEERS=$(CURDIR)/.venv/peers $(FORK) run --with pytest --
LONG_PARTS := test-lower-bounds $(addprefix test-long-,toolkit wheel engine sweeps models benchmarks)

.PHONY: $(LONG_PARTS)
.PHONY: wheel test test-quick test-toolkit test-wheel test-engine test-peers test-long gate test-gate
.PHONY: lint lint-workflows types benchmark benchmark-quality benchmark-gpu gpu-bundle checkpoints constraints

wheel: .venv/toolkit
	@$(FORK) build

# One test of each behaviour, as a queue of jobs. WITH=types adds the type check to it.
test: .venv/dev
	$(FORK) doctor
	@rm -f $(TIMES)
	@$(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory \
		$(addprefix job-,$(QUEUE)); \
	status=$$?; echo "Each job's time, with $(JOBS) at once:"; sort -rn $(TIMES); exit $$status

include tests/jobs.mk

# The toolkit on a miniature upstream: no network, no torch.
test-toolkit: .venv/dev
	$(BIN)/pytest -n auto tests/toolkit

test-quick: .venv/dev
	$(BIN)/pytest -n auto -m "not slow and not long" tests/toolkit

# The quick tests, and those of the package indexes, on the oldest dependencies that we allow.
test-lower-bounds: .venv/lower-bounds/installed
	$(<D)/bin/pytest -n auto -m "not slow and not long" tests/toolkit
	$(<D)/bin/pytest -n auto -m "slow and not long" tests/toolkit/test_indexes.py

# Each part is a target of its own too.
test-long:
	@$(MAKE) --jobs 1 --keep-going --no-print-directory $(LONG_PARTS)

# The tests marked `long`, with more seeds and a kill at every step.
test-long-toolkit: .venv/dev .venv/peers/pip
	$(BIN)/pytest -n auto --long -m "" tests/toolkit

# Every release, feature and Python.
test-long-wheel: .venv/dev
	$(BIN)/pytest -m long tests/wheel
	$(BIN)/pytest $(addprefix tests/wheel/,every_release.py every_feature.py every_python.py newest_testbeds.py)
	$(FORK) run --for 0.33.0 --only timings --with pytest -- pytest tests/engine/timings_alone.py

# Every card, and the other cases of each matrix.
test-long-engine: .venv/dev $(ALL_PEERS)
	$(ENGINE) pytest -m long tests/engine tests/peers

# More seeds for the kernels.
test-long-sweeps: .venv/dev
	$(ENGINE) python -m low_bit.sweep 1000 6200
	$(ENGINE) python -m low_bit.int4_sweep 1000 2200

# Every architecture.
test-long-models: .venv/dev
	HF_HUB_OFFLINE=1 $(ENGINE) python -m architectures
	$(ENGINE) python -m architecture_weights

# The loss of four bits, and the GPU benchmarks' code.
test-long-benchmarks: .venv/dev
	$(ENGINE) python benchmarks/engine/quality.py --models HuggingFaceTB/SmolLM2-135M-Instruct \
		--methods a16w4_int4_hqq a16w4_int4 quantize
	$(ENGINE) python benchmarks/gpu/layer_speed.py --check --shapes 256x64
	$(ENGINE) python benchmarks/gpu/variant_speed.py --check --shapes 256x256
	$(ENGINE) python benchmarks/gpu/checkpoint_check.py --backends gemlite
	$(ENGINE) python benchmarks/gpu/serving_speed.py --backends gemlite --tokens 2 --autotune off \
		--config '{"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}'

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
	$(ENGINE) pytest tests/engine

# The wheel with other projects' real packages.
test-peers: .venv/dev $(PEERS)
	$(ENGINE) pytest tests/peers

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-workflows: .venv/dev
	actionlint
	$(BIN)/zizmor --offline --quiet --persona=pedantic .github/workflows

# What runs inside vLLM is checked against the patched vLLM, as `run` installs it.
types: .venv/dev
	$(BIN)/mypy tools/vllm_fork tools/rebase.py benchmarks/*.py
	$(FORK) run -- sh -c '$(BIN)/mypy --cache-dir .mypy_cache/engine \
		--python-executable "$$VIRTUAL_ENV/bin/python" \
		patchset/overlay/vllm_gemlite tools/vllm_cpu_testbed benchmarks/gpu benchmarks/engine \
		integrations/lmql/lmql_vllm integrations/text-generation-webui/vllm_server'

# CLONE names a clone of Sandermage/genesis-vllm-patches, if you have one.
BENCHMARKS := build_speed delta_speed rebase_speed rebase_success $(if $(CLONE),rebase_real)
ENGINE_BENCHMARKS := gpu/kernel_cost \
	$(addprefix engine/,quantizer_memory quantize_scale timings_cost stream_speed mask_stall)

benchmark: .venv/dev
	@$(BIN)/python -m compileall -q tools/vllm_fork
	$(FORK) sync
	@$(MAKE) --jobs 1 --keep-going --no-print-directory \
		$(addprefix measure/,$(BENCHMARKS) $(ENGINE_BENCHMARKS))

measure/rebase_real: ARGUMENTS = $(CLONE)
$(addprefix measure/,$(BENCHMARKS)): measure/%:
	$(BIN)/python benchmarks/$*.py $(ARGUMENTS)

$(addprefix measure/,$(ENGINE_BENCHMARKS)): measure/%:
	$(FORK) run -- python benchmarks/$*.py

# GGML names llama.cpp's libggml-base.so, if you have it. sinq's hook would patch Transformers.
benchmark-quality: .venv/peers/sinq
	rm -f $</sitecustomize.py
	PYTHONPATH=$(CURDIR)/tests/engine:$(CURDIR)/.venv/peers/sinq $(FORK) run -- \
		python benchmarks/engine/quality.py --json benchmarks/engine/quality.json $(GGML:%=--ggml %)
	$(BIN)/python benchmarks/engine/quality_chart.py benchmarks/engine/quality.json docs/reference/quality.svg

benchmark-gpu: .venv/peers/gemlite
	$(FORK) run -- python benchmarks/gpu/serving_speed.py
	PYTHONPATH=$(CURDIR)/.venv/peers/gemlite $(FORK) run -- python benchmarks/gpu/layer_speed.py
	$(FORK) run -- python benchmarks/gpu/variant_speed.py
	$(FORK) run -- python benchmarks/gpu/checkpoint_check.py
	$(FORK) run -- python benchmarks/gpu/expert_check.py

gpu-bundle: .venv/peers/bundle .venv/peers/fatbin
	@PYTHONPATH=$(CURDIR)/tests/engine:$(CURDIR)/.venv/peers/fatbin $(FORK) run --with pytest -- \
		python benchmarks/gpu/bundle.py dist/gpu-bundle.tar.gz .venv/peers/bundle

# Has the real quantizers write tests/quantizers/ again.
checkpoints: .venv/quantizers
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/.venv/quantizers $(FORK) run -- python tests/quantizers/write.py

# Pins the toolkit's dependencies anew, for CI.
constraints: .venv/toolkit
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate --output-file .ci/constraints.txt pyproject.toml

.venv/toolkit: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@$(BIN)/python -m compileall -q tools/vllm_fork
	@touch $@

# The second install takes ruff down from the formatter's pin.
.venv/lower-bounds/installed: pyproject.toml .venv/toolkit
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '.[dev]'
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --upgrade --editable .
	@touch $@

# Each goes on PYTHONPATH where it is wanted, so that vLLM's environment stays as users get it.
.venv/peers/%: tests/peers/%.txt .venv/toolkit
	rm -rf $@ $@.new
	DISABLE_CUDA=1 $(BIN)/pip install -qq --no-deps --no-compile $(FOR) --target $@.new --requirement $<
	mv $@.new $@

.venv/quantizers: tests/quantizers/requirements.txt .venv/toolkit
	rm -rf $@ $@.new
	$(BIN)/pip install -qq --no-deps --no-compile --target $@.new --requirement $<
	mv $@.new $@

.venv/peers/bundle: FOR := --python-version 3.12 --only-binary :all:
.venv/peers/lmql: $(wildcard integrations/lmql/*.toml integrations/lmql/*/*.py)

.venv/dev: .venv/toolkit
	$(PIP) --editable '.[dev]'
	@touch $@
