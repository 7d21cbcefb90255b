"""The manual names the commands, options and settings that the toolkit has, and no others."""

import re
from types import SimpleNamespace

import click
import pytest

import manual
import miniature
from sandbox import write
from vllm_fork.cli import cli
from vllm_fork.gate import settings
from vllm_fork.patchset import config
from vllm_fork.release import wheel_list


def commands(group, prefix=""):
    for name, command in group.commands.items():
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def options_of(command):
    options = (param for param in command.params if isinstance(param, click.Option))
    return {name for option in options for name in option.opts + option.secondary_opts}


OPTIONS = {name: options_of(command) for name, command in commands(cli)}


def options_in(text):
    return set(re.findall(r"(?<![^\s`])--?[a-zA-Z][\w-]*", text))


def test_the_reference_lists_each_command_with_exactly_its_options():
    page = (manual.ROOT / "docs/reference/commands.md").read_text()
    groups = dict(re.findall(r"(?m)^\| (\*\w+\*) \|([^|]*)\|", page))
    listed = {}
    for name, cell in re.findall(r"(?m)^\| `([a-z]+(?: [a-z]+)?)[^|]*\|[^|]*\|([^|]*)\|$", page):
        shared = (groups[group] for group in re.findall(r"\*\w+\*", cell))
        listed[name] = options_in(" ".join([cell, *shared]))
    assert listed == OPTIONS
    assert options_of(cli) <= options_in(page.partition("| Command |")[0])


def check_call(words):
    """`words` follow `vllm-fork`, and may go on to another program's."""
    words = re.split(r" (?:--|#|\||&&) |\)", re.sub(r"^-C \S+ ", "", words))[0]
    if words.startswith("-"):
        assert options_in(words) <= options_of(cli) | {"--help"}, words
        return
    name = max((name for name in OPTIONS if f"{words} ".startswith(f"{name} ")), default=None)
    assert name, f"vllm-fork has no such command: {words}"
    assert options_in(words) <= OPTIONS[name] | {"--help"}, words


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_every_call_has_a_real_command_and_real_options(page):
    lines = [line for block in manual.blocks(page) for line in block.text.splitlines()]
    for text in lines + manual.code_spans(manual.prose(page)):
        for words in re.findall(r"(?:^|[(/\"]|&& |\| )vllm-fork (?=(\S.*))", text):
            check_call(words)


@pytest.mark.parametrize("page", manual.TOOLKIT_PAGES, ids=lambda page: page.name)
def test_every_option_in_the_toolkits_prose_exists(page):
    for span in manual.code_spans(manual.prose(page)):
        if span.startswith("--"):
            assert options_in(span) <= {"--help"}.union(*OPTIONS.values()), span
        elif span.partition(" ")[0] in OPTIONS:
            check_call(span)


def test_every_toml_example_loads(tmp_path):
    pages = map(manual.blocks, manual.TOOLKIT_PAGES)
    examples = [block for page in pages for block in page if block.language == "toml"]
    loaders = {
        "patchset/fork.toml": lambda text: config.parse((miniature.FORK_TOML + text).encode(), ""),
        "patchset/gate.toml": lambda text: settings.parse(f"format=1\nminimum=1\n{text}".encode()),
        "patchset/release.toml": lambda text: load_wheel_list(tmp_path, text),
    }
    assert {example.file_name for example in examples} == loaders.keys()
    for example in examples:
        loaders[example.file_name](example.text)


def load_wheel_list(folder, text):
    write(folder, {wheel_list.FILE: text})
    return wheel_list.load(SimpleNamespace(patchset=folder))
