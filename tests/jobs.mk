# The queue of `make test`. Each job keeps about one core busy, and the longest start first.
# The files of one job share a process, and with it their imports and their engines.

# One more job than CI has cores, since jobs also wait. Engines cannot share a GPU.
JOBS ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null),1,3)

E := tests/engine
P := tests/peers
serving := $E/test_serving.py $E/test_crowded_server.py $P/test_web_ui.py $P/test_lmql.py \
	$E/test_timed_routes.py $E/test_in_process.py $E/test_constraints.py
ray := $P/test_ray.py
low-bit-engines := $E/test_gemlite_compiled_engine.py $E/test_gemlite_serving.py
compiler := $E/test_gemlite_compiling.py $E/test_int4_cost.py
kernels := $(wildcard $E/low_bit/test_*.py) $P/test_gpu_bundle.py
runner := $E/test_gpu_runner.py $(wildcard $E/test_timings_*.py)
presets := $E/test_gemlite_experts_engine.py $E/test_gemlite_presets.py $E/test_quantize.py
# Each of these starts a server for one optional route, so `make test-long` runs them.
optional-routes := $P/test_cohere.py $P/test_speech.py
GROUPS := serving presets ray low-bit-engines compiler kernels runner
rest := $(filter-out $(foreach group,$(GROUPS) optional-routes,$($(group))),$(wildcard $E/test_*.py $P/test_*.py))

ENGINE_JOBS := $(addprefix job-,$(GROUPS) rest)
QUEUE := job-gate $(ENGINE_JOBS) job-toolkit job-wheel
.PHONY: $(QUEUE) job-install job-types

# The jobs that need no torch run while this downloads.
job-install:
	$(FORK) gate --prepare

job-gate: job-install
	$(FORK) gate --quick --no-own --jobs 1
	$(BIN)/pytest -q tests/gate

$(ENGINE_JOBS): job-%: job-install $(PEERS)
	$(ENGINE) pytest -q --durations 5 $($*)

job-toolkit job-wheel: job-%:
	$(BIN)/pytest -q tests/$*

job-types: job-install
	$(MAKE) types
