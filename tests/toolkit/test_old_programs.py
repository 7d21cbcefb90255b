"""A git or a gh that is too old is named before a command does any work."""

import shutil

import pytest

from sandbox import snapshot


def claim_git_version(fork, version):
    answer = f'[ "$1" = --version ] && exec echo "git version {version}"'
    fork.install_program("git", f'#!/bin/sh\n{answer}\nexec {shutil.which("git")} "$@"\n')


def refusal(fork, command):
    before = snapshot(fork.root), snapshot(fork.cache)
    message = fork.run(*command.split(), status=2).stderr
    assert (snapshot(fork.root), snapshot(fork.cache)) == before
    return message


@pytest.mark.parametrize(
    "command",
    ["add 1", "drop a", "init new --version 1.1", "nightly try", "park a", "rebase", "unpark a"],
)
def test_a_command_that_merges(cold, command):
    claim_git_version(cold, "2.37.3")
    assert refusal(cold, command) == (
        f"error: Merging patches needs git 2.38 or later, and {cold.folder}/bin/git is version "
        "2.37.3.\nUpgrade git.\n"
    )


@pytest.mark.parametrize("command", ["build", "edit", "gate", "init new", "status", "sync"])
def test_any_other_command(cold, command):
    claim_git_version(cold, "2.9.5")
    assert refusal(cold, command).startswith("error: vllm-fork needs git 2.32 or later")
    cold.run(command.split()[0], "--help")


def test_only_a_variants_build_needs_a_git_that_merges(fork):
    claim_git_version(fork, "2.34.1")
    assert fork.build().exists()
    assert "needs git 2.38" in refusal(fork, "build --for 1.1.0")


@pytest.mark.parametrize(
    "command", ["release --build --github", "release --plan --github --runner a", "nightly publish"]
)
def test_gh(gated, command):
    gated.stand_in_for_gh()
    gated.set_github(gated.github | {"version": "2.4.0+dfsg1"})
    assert refusal(gated, command) == (
        f"error: Publishing on GitHub needs gh 2.23 or later, and {gated.folder}/bin/gh is version "
        "2.4.0.\nUpgrade gh.\n"
    )
