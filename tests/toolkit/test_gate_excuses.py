"""A failure on the official wheel excuses ours only if it is real, and is reported if unlike."""

import json

import pytest

from test_gate import with_tests
from vllm_fork.gate import failures, runner


def glitch(gated, name, times):
    """Code that is true on the official wheel's first runs."""
    count = f"(file := open('{gated.notes}/{name}', 'a')).write('x') and file.tell() <= {times}"
    return f"(not ours and {count})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "times"),
    [((), 2), pytest.param(("--quick",), 1, marks=pytest.mark.long)],
    ids=["whole", "quick"],
)
def test_a_glitch_excuses_nothing(gated, flags, times):
    body = f"""
    def test_fails_alike(): assert not ({glitch(gated, "a", times)} or ours), "the server died"
    def test_skips_on_ours():
        assert not {glitch(gated, "b", times)}
        ours and pytest.skip()
    def test_always_fails(): assert False
    def test_prepares(): sys.is_prepared = True
    def test_needs_that(): assert not ({glitch(gated, "c", 1)} or ours) and sys.is_prepared
    """
    with_tests(gated, body, retries=times, related=0)
    assert gated.gate(*flags, status=1)["standings"] == {
        "test_fails_alike": "regressed",
        "test_skips_on_ours": "regressed",
        "test_always_fails": "fails_on_both",
        "test_needs_that": "fails_differently" if flags else "regressed",
    }


@pytest.mark.slow
def test_a_cached_failure_is_run_again_and_corrected(gated):
    """The glitch outlasts the first gate, and is in the import of the whole file."""
    body = f"""
    assert not {glitch(gated, "tries", 2)}
    if not ours:
        def test_vanishes(): ...
    """
    with_tests(gated, body, related=0)
    gated.gate()
    for file in gated.cache.glob("baselines/*.json"):  # As d80f3b6 wrote them.
        old = {
            name: {key: result[key] for key in ("outcome", "seconds", "message")}
            for name, result in json.loads(file.read_text()).items()
        }
        file.write_text(json.dumps(old))

    for _ in range(2):
        assert gated.gate("--quick", status=1)["standings"] == {"test_vanishes": "regressed"}
        assert (gated.notes / "tries").read_text() == "xxx"


@pytest.mark.slow
def test_a_glitch_in_upstreams_version_does_not_excuse_a_patched_test(gated):
    body = f"\n    def test(): assert not {glitch(gated, 'tries', 1)}\n"
    with_tests(gated, body, related=0)
    gated.add_patch("test", {"tests/test_more.py": "def test(): assert False\n"})
    assert gated.gate(status=1)["standings"] == {"test": "broken"}


@pytest.mark.slow
def test_failures_that_differ_are_reported(gated):
    body = """
    import random, uuid
    def test_other_error(): raise (KeyError if ours else OSError)("no model")
    def test_other_value(): assert 1 + ours == 0
    def test_earlier_line():
        if ours: raise OSError
        raise OSError
    def test_chance(tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as server:
            raise OSError(object(), server.getsockname(), tmp_path, uuid.uuid4(), time.time())
    def test_sampled(): raise OSError(random.choices("klmnopqrstuvwxyz", k=20))
    """
    with_tests(gated, body, related=0)
    done = gated.run("gate", "--json")

    tests = {test["test"].rpartition("::")[2]: test for test in json.loads(done.stdout)["tests"]}
    unlike = ["test_other_error", "test_other_value", "test_earlier_line"]
    assert {name: test["standing"] for name, test in tests.items()} == {
        **dict.fromkeys(unlike, "fails_differently"),
        **dict.fromkeys(["test_chance", "test_sampled"], "fails_on_both"),
    }
    assert tests["test_other_error"]["stock_message"] == "OSError: no model"
    assert all(name in done.stderr.partition("in different ways")[2] for name in unlike)
    (summary,) = gated.root.glob("dist/gate/*/summary.md")
    assert "Official: OSError: no model. Ours: KeyError: " in summary.read_text()


@pytest.mark.parametrize(
    ("template", "first", "second", "is_alike"),
    [
        ("ConnectionError: http://localhost:{}/health", 41213, 8000, True),
        ("OSError: cannot bind ('127.0.0.1', {})", 41213, 50021, True),
        ("RuntimeError: (EngineCore pid={}) died", 7, 312, True),
        ("TimeoutError: after {} seconds", 1.52, 10.7, True),
        ("AssertionError: chatcmpl-{}", "9f2c41d07ab3e651", "04aa7c1e9b3d52f8", True),
        ("AssertionError: {}", "0.35.0", "0.35.0+gemlite.1.g3afda0950e", True),
        ("FileNotFoundError: '/tmp/gate-{}/model'", "kk8vybt2", "0smcvin_", True),
        ('AssertionError:\n  File "vllm/config.py", line {}, in check', 70, 73, True),
        ("{}: in <module>\nE   ModuleNotFoundError: No module named 'ray'", "a.py", "b.py", True),
        ("a.py:1: in <module>\nE   ModuleNotFoundError: No module named {}", "ray", "ours", False),
        ("ValidationError: 1 error\n  Value error, {}", "no Triton", "no such field", False),
        ("assert {} == 4096", 2048, 1024, False),
        ("openai.APIStatusError: Error code: {}", 400, 500, False),
    ],
)
def test_only_what_varies_by_chance_is_ignored(template, first, second, is_alike):
    results = (runner.TestResult("failed", message=template.format(v)) for v in (first, second))
    assert failures.are_alike(*results) == is_alike
