"""`parse_known_args` on a command line that vLLM shares with a host, beside stock's own code."""

import argparse
import importlib.util
import random
import re
import shutil
import subprocess
from collections import Counter
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.utils import argparse_utils
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pages import ROOT
from vllm_gemlite.host import arguments
from vllm_gemlite.host.engine_args import parse_engine_args

PATH = "vllm/utils/argparse_utils.py"


def load_stock(folder):
    """Upstream's module: the installed one with our patch undone, and checked by its blob's id."""
    patch = ROOT / "patchset/vllm/shared-argv.patch"
    file = folder / PATH
    file.parent.mkdir(parents=True)
    shutil.copy(argparse_utils.__file__, file)
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    subprocess.run(["git", "apply", "--reverse", patch], cwd=folder, check=True)
    blob = subprocess.check_output(["git", "hash-object", "--no-filters", file], text=True)
    assert re.search(rf"(?m)^index {blob.strip()}\.\.", patch.read_text())

    spec = importlib.util.spec_from_file_location(f"vllm.{folder.name}", file)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict("sys.modules", {spec.name: module}):
        spec.loader.exec_module(module)
    return module.FlexibleArgumentParser


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return load_stock(tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def parser():
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def outcome(parse, line):
    """What `parse` returns, or None if it refuses the line."""
    try:
        result = parse(list(line))
    except SystemExit:
        return None
    namespace, rest = result if isinstance(result, tuple) else (result, [])
    return vars(namespace), rest


# Random parsers and lines

VLLM_FLAGS = [
    *("--model", "--seed", "--max-model-len", "-tp", "-q", "--served-model-name", "-cc"),
    *("--enforce-eager", "--cpu-offload-gb", "--lora-dtype", "--hf-overrides"),
]
HOST_FLAGS = [
    *("--out_dir", "--out-file", "--dry_run", "--log.level", "--config", "--bias", "--prompt"),
    *("--names", "--max_tokens", "--model.name", "--seed_file", "-n", "-v", "-O", "-lr", "+x"),
]
FLAG_KINDS = [
    *({}, {}, {"type": float}, {"required": True}, {"nargs": 2}, {"const": "c", "nargs": "?"}),
    *({"nargs": each} for each in ("*", "+", argparse.REMAINDER)),
    *({"action": each} for each in ("store_true", "count", "append")),
]
VALUES = [
    *("1", "2", "3", "0.5", "-0.5", "-1", "a", "b_c", "in.txt", "host.json", "host.yaml", "serve"),
    *("run", "", "-", "- Buy milk.", "--foo_bar baz", "a=b.c", "{}"),
]
OTHER_WORDS = [
    *("--", "--unknown", "--un_known=1", "--model.path", "--seed.x=1", "--out-dir", "--out_file"),
    *("--dry", "--prom", "--out", "--log", "-n5", "-vv", "-qawq", "-z", "-x.y", "@args.txt"),
]
# What the manual says that a word means, in words that stock takes that way.
DOCUMENTED = {
    "--max_model_len": "--max-model-len",
    "--served_model_name": "--served-model-name",
    "--no_enforce_eager": "--no-enforce-eager",
    "--cpu": "--the-hosts-cpu",
    "--lora": "--the-hosts-lora",
    "--enforce": "--the-hosts-enforce",
}


def add_random_arguments(parser, rng, vllm_parser):
    """Add some of vLLM's own flags and some of a host's, and return their names."""
    names = rng.sample(VLLM_FLAGS, rng.choice([0, 3, len(VLLM_FLAGS)]))
    for name in names:
        parser._add_action(vllm_parser._option_string_actions[name])
    for name in rng.sample(HOST_FLAGS, rng.randint(0, 6)):
        if name[0] in parser.prefix_chars:
            rng.choice([parser, parser.add_argument_group()]).add_argument(
                name, **rng.choice(FLAG_KINDS)
            )
            names.append(name)
    return names


def random_parser(flexible, seed, vllm_parser):
    """Return a parser's method, and the flags and commands that it knows."""
    rng = random.Random(seed)
    settings = {
        "prefix_chars": rng.choice(["-", "-+"]),
        "fromfile_prefix_chars": rng.choice([None, "@"]),
        "allow_abbrev": rng.random() < 0.8,
    }
    has_commands = rng.random() < 0.25
    kind = argparse.ArgumentParser if has_commands and rng.random() < 0.5 else flexible
    parser = kind(**settings)
    if has_commands:
        command = parser.add_subparsers(dest="command", parser_class=flexible).add_parser("run")
        return parser.parse_known_args, add_random_arguments(command, rng, vllm_parser), ["run"]

    names = add_random_arguments(parser, rng, vllm_parser)
    counts = rng.choices([None, "?", "*", "+", argparse.REMAINDER], k=rng.randint(0, 2))
    for number, count in enumerate(counts):
        parser.add_argument(f"positional{number}", nargs=count)
    if argparse.REMAINDER not in counts and rng.random() < 0.2:
        return parser.parse_known_intermixed_args, names, []
    return parser.parse_known_args, names, []


def random_line(rng, names):
    line = []
    for _ in range(rng.randint(1, 5)):
        word = rng.choice(rng.choice([names or VALUES] * 2 + [OTHER_WORDS, VALUES, [*DOCUMENTED]]))
        value = rng.choice(rng.choice([VALUES, ["1", "2"]]))
        line += rng.choice([[word], [word, value], [word, value], [f"{word}={value}"]])
    return line


def as_documented(value):
    """Respell the documented words in a line, or in what a parser made of one."""
    if isinstance(value, dict):
        return {key: as_documented(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_documented(each) for each in value]
    if isinstance(value, str):
        name, equals, rest = value.partition("=")
        return DOCUMENTED.get(name, name) + equals + rest
    return value


def test_a_host_gets_what_stock_gives_it(stock, parser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "args.txt").write_text("--out_dir\nx\n--seed=4\n")
    (tmp_path / "host.yaml").write_text("seed: 9\ncolour: red\n")
    monkeypatch.setattr(argparse.ArgumentParser, "print_usage", lambda *_: None)  # It is slow.
    accepted = Counter()
    for seed in range(500):
        ours, names, start = random_parser(FlexibleArgumentParser, seed, parser)
        theirs, _, _ = random_parser(stock, seed, parser)
        rng = random.Random(seed)
        for _ in range(20):
            line = start + random_line(rng, names)
            expected = outcome(theirs, as_documented(line))
            if expected is not None:
                assert as_documented(outcome(ours, line)) == as_documented(expected), (seed, line)
                accepted[line == as_documented(line)] += 1
    assert min(accepted[True], accepted[False]) > 1000


# Chosen lines


def host_parser(kind, vllm_parser, added):
    parser = kind(
        parents=[vllm_parser], add_help=False, prefix_chars="-+", fromfile_prefix_chars="@"
    )
    for name, settings in added.items():
        parser.add_argument(name, **settings)
    return parser


@pytest.mark.parametrize(
    ("added", "line", "values", "rest"),
    [
        ({"--out_dir": {"required": True}}, ["--out_dir", "x"], {"out_dir": "x"}, []),
        ({"--out-dir": {}}, ["--out_dir", "x"], {"out_dir": None}, ["--out_dir", "x"]),
        ({"--out-dir": {}}, ["--out", "x"], {"out_dir": "x"}, []),
        ({"--log.level": {}}, ["--log.level", "debug"], {"log.level": "debug"}, []),
        ({"-v": {"action": "count"}}, ["-vv", "-qawq"], {"v": 2, "quantization": "awq"}, []),
        ({"+x": {}}, ["+x", "1", "@args.txt"], {"x": "1", "seed": 4}, []),
        ({"--bias": {"type": float}}, ["--bias", "-0.5"], {"bias": -0.5}, []),
        ({"--prompt": {}}, ["--prompt", "- Buy milk."], {"prompt": "- Buy milk."}, []),
        ({"--prompt": {}}, ["--prompt", "--foo_bar baz"], {"prompt": "--foo_bar baz"}, []),
        ({"--config": {}}, ["--config", "host.yaml"], {"config": "host.yaml"}, []),
        ({"file": {}}, ["--unknown", "in.txt"], {"file": "in.txt"}, ["--unknown"]),
        ({"file": {}}, ["--", "in.txt"], {"file": "in.txt"}, []),
        ({"file": {}}, ["serve", "--model", "m"], {"file": "serve", "model": "m"}, []),
        ({"files": {"nargs": "*"}}, ["a", "--seed", "1", "b"], {"files": ["a"]}, ["b"]),
        ({"job": {"nargs": "..."}}, ["x.py", "--lr", "3"], {"job": ["x.py", "--lr", "3"]}, []),
        ({}, ["--model.path", "x"], {"model": EngineArgs.model}, ["--model.path", "x"]),
    ],
)
def test_a_hosts_own_arguments(stock, parser, tmp_path, monkeypatch, added, line, values, rest):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "args.txt").write_text("--seed\n4\n")
    ours, theirs = (host_parser(kind, parser, added) for kind in (FlexibleArgumentParser, stock))
    result = outcome(ours.parse_known_args, line)
    assert result == outcome(theirs.parse_known_args, line)
    assert ({name: result[0][name] for name in values}, result[1]) == (values, rest)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--max_model_len 512", "--cpu"),
        ("--max-model-len=512 --enforce_eager", "--lora my_adapter --listen_port 7860"),
        ("--max_model_len=512 --seed -1 -tp 2", "--max-model 9 -t -tpx notes.txt"),
        ("--served-model-name a b --no-enable_prefix_caching", "--temperature -0.5"),
        ("-O3 --compilation_config.cudagraph_mode NONE", "--theme.colour=dark --tag a_b"),
        ("-O 1 -cc.mode=3 -cc.custom_ops+ all,-rms_norm", "--model.path x"),
        ("--hf_overrides.rope.factor -0.5 --hf-overrides.rope.name=a.b", "-Out"),
        ('--additional-config {"a":1} --limit_mm_per_prompt.image 2', "-"),
        ("--model some_model", "--config host.yaml"),
    ],
)
def test_vllms_flags_mean_what_they_do_in_parse_args(parser, ours, theirs):
    expected = vars(parser.parse_args(ours.split()))
    assert expected != vars(parser.parse_args([]))
    for line in f"{ours} {theirs}", f"{theirs} {ours}":
        for parse in parser.parse_known_args, parser.parse_known_intermixed_args:
            assert outcome(parse, line.split()) == (expected, theirs.split())


def test_every_flag_whose_field_holds_an_object_takes_dotted_keys(parser):
    holds_object = re.compile(r"\bdict\[|Config\b|HfOverrides")
    types = {field.name: str(field.type) for field in EngineArgs.__dataclass_fields__.values()}
    flags = [each for each in parser._actions if holds_object.search(types.get(each.dest, ""))]
    assert len(flags) > 15
    assert [each.dest for each in flags if not arguments._takes_json(each)] == []


def test_an_abbreviation_is_left_to_the_host_with_a_warning(parser):
    with mock.patch.object(arguments.logger, "warning_once") as warn:
        args, rest = parser.parse_known_args(["--tensor-parallel=2", "--lora"])
    assert (args.tensor_parallel_size, rest) == (1, ["--tensor-parallel=2", "--lora"])
    assert [call.args[1:] for call in warn.call_args_list] == [
        ("--tensor-parallel", "--tensor-parallel-size")
    ]


def test_abbreviations_stay_where_nothing_can_be_left_over(parser):
    line = ["--max-model-l", "7"]
    assert parser.parse_args(line).max_model_len == 7
    assert parser.parse_intermixed_args(line).max_model_len == 7
    plain = argparse.ArgumentParser()
    commands = plain.add_subparsers(parser_class=FlexibleArgumentParser)
    commands.add_parser("run", parents=[parser], add_help=False).add_argument("--out_dir")
    args = plain.parse_args(["run", *line, "--out_dir", "x"])
    assert (args.max_model_len, args.out_dir) == (7, "x")


def test_a_subclass_may_build_parse_args_on_parse_known_args():
    class Lenient(FlexibleArgumentParser):
        def parse_args(self, args=None, namespace=None):
            return self.parse_known_args(args, namespace)[0]

    args = EngineArgs.add_cli_args(Lenient()).parse_args(["--cpu", "--hf_overrides.a", "1"])
    assert args.hf_overrides == {"a": 1}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--cpu --tensor_parallel_size many", "--tensor-parallel-size"),
        ("--compilation_config.no_such_key 1", "no_such_key"),
        ("--hf_overrides.a", "--hf-overrides.a"),
    ],
)
def test_a_bad_value_is_an_error(parser, capsys, line, named):
    assert outcome(parser.parse_known_args, line.split()) is None
    assert named in capsys.readouterr().err.partition("error:")[2]


def test_the_plain_function():
    line = ["--cpu", "--max_model_len", "1k", "--help", "--", "--seed", "1"]
    engine_args, rest = parse_engine_args(line)
    assert (engine_args.max_model_len, engine_args.seed) == (1000, 0)
    assert rest == ["--cpu", "--help", "--", "--seed", "1"]
