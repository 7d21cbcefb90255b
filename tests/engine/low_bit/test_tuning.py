"""The choice of tiles, and the results on disk. A formula stands in for the GPU's clock."""

import itertools
import json
import math
import multiprocessing
import os
import shutil
import signal
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

from low_bit import reference
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm import timing, tuning_cache
from vllm_gemlite.gemm.deadline import Deadline
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite import api, configs, launch, op, shipped_configs, tuning
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import Problem
from vllm_gemlite.gemm.tuning_cache import TuningCache

NEW = Gpu("NVIDIA Next", 90, 100, 0)
H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 0)
PROBLEM = Problem(FORMATS["uint4.a16"], torch.float16, 4096, 4096, 128)
OPERANDS = reference.random_layer(PROBLEM.format, torch.float16, 128, 8, 128)
BEST = LaunchConfig(configs.GEMM_SPLITK, 16, 256, 32, split=2, warps=2, stages=4)


@pytest.fixture(autouse=True)
def clock():
    """Tiles take longer the further they are from `BEST`, and those in `too_large` do not fit."""
    clock = mock.Mock(too_large=lambda _tile: False, error=OutOfResources(2, 1, "shared memory"))

    def multiply(_x, _operands, problem, config):
        if clock.too_large(config):
            raise clock.error
        pairs = (
            (getattr(config, key), getattr(BEST, key))
            for key in ("n", "k", "split", "warps", "stages")
        )
        return 1 + sum(abs(math.log2(mine / best)) for mine, best in pairs)

    with (
        mock.patch.object(launch, "multiply", multiply),
        mock.patch.object(timing, "time_with_cuda_graph", lambda layer, copies: layer(copies[0])),
        mock.patch.dict(op.plans),
    ):
        yield clock


def choose(folder, mode, gpu=NEW, problem=PROBLEM, deadline=math.inf):
    tuner = tuning.Tuner(gpu, mode, TuningCache(folder, gpu), Deadline(deadline))
    tile = tuner.choose(problem, OPERANDS, 16)
    return tile, *tuner.sources, tuner.benchmarks


def test_off_measures_nothing_and_takes_the_cards_table_or_a_guess(tmp_path):
    table = json.loads((api.FOLDER / "configs" / "h100.json").read_text())
    entry = table["GEMM_SPLITK"]["(16, 4096, 4096, 128, 8, 104)"]
    assert choose(tmp_path, "off", H100) == (
        LaunchConfig.from_gemlite("GEMM_SPLITK", entry),
        "shipped",
        0,
    )
    assert choose(tmp_path, "off") == (configs.default_configs(PROBLEM, 16, NEW)[0], "guessed", 0)
    assert not list(tmp_path.iterdir())


def test_fast_measures_a_few_tiles_once_and_only_where_the_table_has_none(tmp_path):
    assert choose(tmp_path, "fast", H100)[1:] == ("shipped", 0)
    two_bits = PROBLEM._replace(format=FORMATS["uint2.a16"])
    assert choose(tmp_path, "fast", H100, two_bits)[1:] == ("tuned", 3)
    tile, *how = choose(tmp_path, "fast")
    assert how == ["tuned", 3]
    assert tile != configs.default_configs(PROBLEM, 16, NEW)[0]
    assert choose(tmp_path, "fast") == (tile, "saved", 0)


def test_max_finds_a_tile_that_no_list_has_and_fast_then_uses_it(tmp_path):
    assert BEST not in shipped_configs.candidates(PROBLEM, 16) + configs.default_configs(
        PROBLEM, 16, NEW
    )
    choose(tmp_path, "fast")
    tile, source, _ = choose(tmp_path, "max")
    assert (replace(tile, order=0), source) == (BEST, "tuned")
    assert choose(tmp_path, "max") == choose(tmp_path, "fast") == (tile, "saved", 0)
    assert choose(tmp_path, "off")[1] == "guessed"


@pytest.mark.parametrize("mode", ["off", "fast", "max"])
@pytest.mark.parametrize("gpu", [H100, NEW], ids=["table", "none"])
def test_a_tile_that_does_not_fit_is_never_chosen(tmp_path, clock, mode, gpu):
    choose(tmp_path, mode, gpu)
    clock.too_large = lambda tile: tile.n * tile.k > 16 * 32
    assert not clock.too_large(choose(tmp_path, mode, gpu)[0])
    clock.too_large = lambda _tile: True
    with pytest.raises(tuning.NoConfig, match=f"runs on the {gpu.name}: .*shared memory"):
        choose(tmp_path, mode, gpu)


@pytest.mark.parametrize("mode", ["off", "fast", "max"])
@pytest.mark.parametrize("error", [RuntimeError("PassManager::run failed"), AssertionError()])
def test_a_tile_that_does_not_compile_is_passed_over_whatever_it_raises(
    tmp_path, clock, mode, error
):
    first = choose(tmp_path, mode)[0]
    clock.too_large, clock.error = lambda tile: tile.n == first.n, error
    with mock.patch.object(tuning.logger, "warning") as warning:
        assert choose(tmp_path, mode)[0].n != first.n
    assert warning.call_args.args[-1] == (str(error) or "AssertionError")


def test_running_out_of_memory_is_not_blamed_on_the_tile(tmp_path, clock):
    clock.too_large, clock.error = lambda _tile: True, torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        choose(tmp_path, "fast")


def test_a_deadline_cuts_a_search_short_and_only_a_whole_one_is_saved(tmp_path):
    with mock.patch("time.time", side_effect=itertools.count()):
        assert choose(tmp_path, "max", deadline=5)[1:] == ("tuned", 5)
    assert choose(tmp_path, "max", H100, deadline=0)[1:] == ("shipped", 0)
    assert choose(tmp_path, "fast", deadline=0)[1:] == ("guessed", 0)
    assert not list(tmp_path.iterdir())
    tile = choose(tmp_path, "max")[0]
    assert choose(tmp_path, "max", deadline=0) == (tile, "saved", 0)


def test_results_are_kept_apart_by_gpu_triton_and_kernel_version(tmp_path):
    choose(tmp_path, "fast")
    assert choose(tmp_path, "fast", replace(NEW, name="NVIDIA Other"))[1] == "tuned"
    assert choose(tmp_path, "fast", replace(NEW, sm_count=50))[1] == "tuned", "A part of a GPU."
    with mock.patch("triton.__version__", "9.9"):
        assert choose(tmp_path, "fast")[1] == "tuned"
    with mock.patch.object(api, "version", return_value="other"):
        assert choose(tmp_path, "fast")[1] == "tuned"
    assert choose(tmp_path, "fast")[1] == "saved"


def test_what_the_first_release_saved_is_still_found_and_used(tmp_path):
    """If gemlite's kernels have changed since, it is rightly orphaned: rename its folder."""
    shutil.copytree(Path(__file__).with_name("tuning_format_1"), tmp_path, dirs_exist_ok=True)
    with mock.patch("triton.__version__", "3.8.0"):
        assert choose(tmp_path, "max") == (replace(BEST, order=2), "saved", 0)


def test_a_saved_tile_keeps_warps_that_only_some_cards_compile(tmp_path, clock):
    problem = Problem(FORMATS["mxfp4.fp8"], torch.bfloat16, 4096, 4096, 32)
    tile = LaunchConfig(configs.GEMM_SPLITK, 16, 16, 64, warps=8)
    assert configs.clamp_to_problem(tile, problem, 16).warps == 4
    TuningCache(tmp_path, NEW).save(tuning.cache_name(problem, 16, "max"), asdict(tile))
    assert choose(tmp_path, "fast", problem=problem) == (tile, "saved", 0)
    clock.too_large = tile.__eq__
    assert choose(tmp_path, "fast", problem=problem)[1] == "tuned"


def document(format=1, **changes):
    return json.dumps({"format": format, "tile": asdict(BEST) | changes}).encode()


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\0" * 99, b"\xff\xfe", b"[]", b"null", document()[:-9], document(format=2)),
        *(document(k=24), document(k=4), document(n=32.0), document(split=None), document(more=1)),
        *(document(kernel="GEMV_REVSPLITK"), document(kernel=[]), document(stages=True)),
        *(document(warps=0), document(warps=3), document(warps=16)),
    ],
    ids=range(18),
)
def test_a_damaged_result_is_tuned_again_and_mended(tmp_path, content):
    tile = choose(tmp_path, "fast")[0]
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(content)
    assert choose(tmp_path, "fast")[:2] == (tile, "tuned")
    assert choose(tmp_path, "fast")[:2] == (tile, "saved")


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    tuner = tuning.Tuner(NEW, "fast", TuningCache(tmp_path / "file", NEW))
    with mock.patch.object(tuning_cache.logger, "warning") as warning:
        op.prepare(PROBLEM, OPERANDS, tuner)
    assert (warning.call_count, len(op.plans[PROBLEM])) == (1, len(tuning.BUCKETS))


def write_and_read(store, dies_at):
    for turn in range(200):
        if turn == dies_at:
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        name = tuning.cache_name(PROBLEM, 16, "max")
        store.save(name, asdict(replace(BEST, stages=1 + turn % 4)))
        assert store.load(name)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_write_at_once_or_die_midway_leave_a_whole_result(tmp_path):
    store, fork = TuningCache(tmp_path, NEW), multiprocessing.get_context("fork")
    workers = [fork.Process(target=write_and_read, args=(store, n)) for n in (None, None, 0, 77)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, -signal.SIGKILL, -signal.SIGKILL]
    assert choose(tmp_path, "max")[1:] == ("saved", 0)


@pytest.mark.parametrize(
    ("gpu", "table"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H200", "h100"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX 6000 Ada Generation", "6000_ada"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_table_is_matched_by_whole_words_of_the_cards_name(gpu, table):
    assert shipped_configs.table_for(replace(NEW, name=gpu)) == table


@pytest.mark.parametrize("group", [64, 128])
def test_every_nvidia_table_covers_llama_8b(group):
    names = {path.stem for path in api.FOLDER.glob("configs/*.json")} - {"mi300x"}
    assert len(names) == 10
    for name in names:
        for inputs, outputs in (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096):
            problem = PROBLEM._replace(k=inputs, n=outputs, group=group)
            for rows in tuning.BUCKETS:
                assert shipped_configs.nearest_config(problem, rows, replace(NEW, name=name)), (
                    name,
                    problem,
                    rows,
                )
