"""The choice of tiles, and the results on disk. A formula stands in for the GPU's clock."""

import json
import math
import multiprocessing
import os
import signal
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

from low_bit import reference
from vllm_gemlite.kernels import launch, library, op, results, stopwatch, tables, tiles, tuning
from vllm_gemlite.kernels.cards import Card
from vllm_gemlite.kernels.formats import FORMATS, Problem
from vllm_gemlite.kernels.results import Results
from vllm_gemlite.kernels.tiles import Tile

NEW = Card("NVIDIA Next", 90, 100, 0)
H100 = Card("NVIDIA H100 80GB HBM3", 90, 132, 0)
PROBLEM = Problem(FORMATS["uint4.a16"], torch.float16, 4096, 4096, 128)
OPERANDS = reference.random_layer(PROBLEM.format, torch.float16, 128, 8, 128)
BEST = Tile(tiles.GEMM_SPLITK, 16, 256, 32, split=2, warps=2, stages=4)


@pytest.fixture(autouse=True)
def gpu():
    """Tiles take longer the further they are from `BEST`, and those in `too_large` do not fit."""
    gpu = mock.Mock(too_large=lambda _tile: False)

    def multiply(_x, _operands, problem, tile):
        if gpu.too_large(tile):
            raise OutOfResources(2, 1, "shared memory")
        pairs = (
            (getattr(tile, key), getattr(BEST, key))
            for key in ("n", "k", "split", "warps", "stages")
        )
        return 1 + sum(abs(math.log2(mine / best)) for mine, best in pairs)

    with (
        mock.patch.object(launch, "multiply", multiply),
        mock.patch.object(stopwatch, "seconds", lambda layer, copies: layer(copies[0])),
        mock.patch.dict(op.plans),
    ):
        yield gpu


def choose(folder, mode, card=NEW, problem=PROBLEM):
    tuner = tuning.Tuner(card, mode, Results(folder, card))
    tile = tuner.choose(problem, OPERANDS, 16)
    return tile, *tuner.sources, tuner.benchmarks


def test_off_measures_nothing_and_takes_the_cards_table_or_a_guess(tmp_path):
    table = json.loads((library.FOLDER / "configs" / "h100.json").read_text())
    entry = table["GEMM_SPLITK"]["(16, 4096, 4096, 128, 8, 104)"]
    assert choose(tmp_path, "off", H100) == (Tile.from_gemlite("GEMM_SPLITK", entry), "shipped", 0)
    assert choose(tmp_path, "off") == (tiles.guesses(PROBLEM, 16, NEW)[0], "guessed", 0)
    assert not list(tmp_path.iterdir())


def test_fast_measures_a_few_tiles_once_and_only_where_the_table_has_none(tmp_path):
    assert choose(tmp_path, "fast", H100)[1:] == ("shipped", 0)
    two_bits = PROBLEM._replace(format=FORMATS["uint2.a16"])
    assert choose(tmp_path, "fast", H100, two_bits)[1:] == ("tuned", 3)
    tile, *how = choose(tmp_path, "fast")
    assert how == ["tuned", 3]
    assert tile != tiles.guesses(PROBLEM, 16, NEW)[0]
    assert choose(tmp_path, "fast") == (tile, "saved", 0)


def test_max_finds_a_tile_that_no_list_has_and_fast_then_uses_it(tmp_path):
    assert BEST not in tables.candidates(PROBLEM, 16) + tiles.guesses(PROBLEM, 16, NEW)
    choose(tmp_path, "fast")
    tile, source, _ = choose(tmp_path, "max")
    assert (replace(tile, order=0), source) == (BEST, "tuned")
    assert choose(tmp_path, "max") == choose(tmp_path, "fast") == (tile, "saved", 0)
    assert choose(tmp_path, "off")[1] == "guessed"


@pytest.mark.parametrize("mode", ["off", "fast", "max"])
@pytest.mark.parametrize("card", [H100, NEW], ids=["table", "none"])
def test_a_tile_that_does_not_fit_is_never_chosen(tmp_path, gpu, mode, card):
    choose(tmp_path, mode, card)
    gpu.too_large = lambda tile: tile.n * tile.k > 16 * 32
    assert not gpu.too_large(choose(tmp_path, mode, card)[0])
    gpu.too_large = lambda _tile: True
    with pytest.raises(tuning.NoTile, match=f"runs on the {card.name}: .*shared memory"):
        choose(tmp_path, mode, card)


def test_results_are_kept_apart_by_gpu_triton_and_kernel_version(tmp_path):
    choose(tmp_path, "fast")
    assert choose(tmp_path, "fast", replace(NEW, name="NVIDIA Other"))[1] == "tuned"
    assert choose(tmp_path, "fast", replace(NEW, processors=50))[1] == "tuned", "A part of a GPU."
    with mock.patch("triton.__version__", "9.9"):
        assert choose(tmp_path, "fast")[1] == "tuned"
    with mock.patch.object(library, "version", return_value="other"):
        assert choose(tmp_path, "fast")[1] == "tuned"
    assert choose(tmp_path, "fast")[1] == "saved"


def test_a_file_of_format_1_is_read(tmp_path):
    folder = Results(tmp_path, NEW).folder
    folder.mkdir(parents=True)
    (folder / "uint4.a16-float16-k4096-n4096-g128-m16-max.json").write_text(
        '{"format": 1, "tile": {"kernel": "GEMM_SPLITK", "m": 16, "n": 256, "k": 32, "split": 2, '
        '"order": 0, "warps": 2, "stages": 4}}\n'
    )
    assert choose(tmp_path, "max") == (BEST, "saved", 0)


def document(format=1, **changes):
    return json.dumps({"format": format, "tile": asdict(BEST) | changes}).encode()


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\0" * 99, b"\xff\xfe", b"[]", b"null", document()[:-9], document(format=2)),
        *(document(k=24), document(k=4), document(n=32.0), document(split=None), document(more=1)),
        *(document(kernel="GEMV_REVSPLITK"), document(kernel=[]), document(stages=True)),
    ],
    ids=range(15),
)
def test_a_damaged_result_is_tuned_again_and_mended(tmp_path, content):
    tile = choose(tmp_path, "fast")[0]
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(content)
    assert choose(tmp_path, "fast")[:2] == (tile, "tuned")
    assert choose(tmp_path, "fast")[:2] == (tile, "saved")


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    tuner = tuning.Tuner(NEW, "fast", Results(tmp_path / "file", NEW))
    with mock.patch.object(results.logger, "warning") as warning:
        op.prepare(PROBLEM, OPERANDS, tuner)
    assert (warning.call_count, len(op.plans[PROBLEM])) == (1, len(tuning.BUCKETS))


def write_and_read(store, dies_at):
    for turn in range(200):
        if turn == dies_at:
            os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        store.save(PROBLEM, 16, "max", replace(BEST, stages=1 + turn % 4))
        assert store.load(PROBLEM, 16, "max")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_write_at_once_or_die_midway_leave_a_whole_result(tmp_path):
    store, fork = Results(tmp_path, NEW), multiprocessing.get_context("fork")
    workers = [fork.Process(target=write_and_read, args=(store, n)) for n in (None, None, 0, 77)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, -signal.SIGKILL, -signal.SIGKILL]
    assert choose(tmp_path, "max")[1:] == ("saved", 0)


@pytest.mark.parametrize(
    ("card", "table"),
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
def test_a_table_is_matched_by_whole_words_of_the_cards_name(card, table):
    assert tables.name(replace(NEW, name=card)) == table


@pytest.mark.parametrize("group", [64, 128])
def test_every_nvidia_table_covers_llama_8b(group):
    names = {path.stem for path in library.FOLDER.glob("configs/*.json")} - {"mi300x"}
    assert len(names) == 10
    for name in names:
        for inputs, outputs in (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096):
            problem = PROBLEM._replace(inputs=inputs, outputs=outputs, group=group)
            for rows in tuning.BUCKETS:
                assert tables.measured(problem, rows, replace(NEW, name=name)), (
                    name,
                    problem,
                    rows,
                )
