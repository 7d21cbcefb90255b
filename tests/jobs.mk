# The queue of `make test`. Each job keeps about one core busy, and the longest start first.
# The files of one job share a process, and with it their imports and their engines.

# One more job than there are cores, since jobs also wait. Engines cannot share a GPU.
FITTING = $(BIN)/python -c 'from vllm_fork import machine; print(machine.jobs(7, spare=1))'
JOBS ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null),1,$(shell $(FITTING)))

E := tests/engine
P := tests/peers
serving := $E/test_serving.py $E/test_crowded_server.py $P/test_web_ui.py $P/test_lmql.py \
	$E/test_timed_routes.py $E/test_in_process.py $E/test_constraints.py
ray := $P/test_ray.py
low-bit-engines := $E/test_gemlite_compiled_engine.py $E/test_gemlite_serving.py
compiler := $E/test_gemlite_compiling.py $E/test_cuda_choices.py $E/test_int4_cost.py $E/test_wgmma_races.py
kernels := $(wildcard $E/low_bit/test_*.py) $P/test_gpu_bundle.py
runner := $E/test_gpu_runner.py $(wildcard $E/test_timings_*.py)
presets := $E/test_gemlite_experts_engine.py $E/test_gemlite_presets.py
quantize := $(wildcard $E/test_quantize*.py) $E/test_gemlite_calibration.py
GROUPS := serving ray quantize presets low-bit-engines compiler kernels runner
rest := $(filter-out $(foreach group,$(GROUPS),$($(group))),$(wildcard $E/test_*.py $P/test_*.py))

ENGINE_JOBS := $(GROUPS) rest
QUEUE := gate toolkit wheel rest $(WITH) $(GROUPS)
TIMES := .venv/job-times

# The jobs that need no torch run while the others wait for this one.
command-install = $(FORK) gate --prepare
$(addprefix job-,gate types $(ENGINE_JOBS)): job-install
$(addprefix job-,$(ENGINE_JOBS)): $(PEERS)

command-gate = $(FORK) gate --quick --short --no-own --jobs 1 && $(BIN)/pytest -q tests/gate
command-toolkit = $(BIN)/pytest -q --durations 5 tests/toolkit
command-wheel = $(BIN)/pytest -q --durations 5 tests/wheel
command-types = $(MAKE) types
$(foreach job,$(ENGINE_JOBS),$(eval command-$(job) = $$(ENGINE) pytest -q --durations 5 $($(job))))

job-%:
	@start=$$(date +%s); result=passed; $(command-$*) || result=FAILED; \
	printf '%6d s  %-16s %s\n' $$(($$(date +%s) - start)) $* $$result >> $(TIMES); \
	test $$result = passed
