"""`doctor`, with scripts that stand in for the programs of a machine that is not ready."""

import pytest

pytestmark = pytest.mark.slow


def test_a_machine_that_is_ready(cold):
    assert "can rebase, run and gate" in cold.run("doctor", cwd=cold.folder).stderr


def test_every_problem_is_named_at_once_with_its_remedy(cold):
    cold.install_program("git", "#!/bin/sh\necho git version 2.34.1\n")
    cold.install_program("unshare", "#!/bin/sh\necho Operation not permitted >&2; exit 1\n")
    cold.install_program("old", "#!/bin/sh\necho 'g++ (GCC) 11.4.0 Free Software Foundation'\n")
    cold.env["CUDA_VISIBLE_DEVICES"] = ""

    _, git, compiler, namespaces = cold.fails("doctor", status=1, env={"CXX": "old"}).split("\n\n")

    assert git.startswith("Merging patches needs git 2.38 or later")
    assert git.endswith("/bin/git is version 2.34.1.\nUpgrade git.")
    assert compiler.startswith("The CPU testbed needs g++ 12, and old is version 11.")
    assert "Operation not permitted\nAllow user namespaces." in namespaces
    bare = cold.fails("doctor", status=1, env={"PATH": str(cold.folder)})
    assert all(
        words in bare
        for words in (
            "git is not installed",
            "Install g++",
            "util-linux",
            "--fuzzy` needs GNU patch",
        )
    )
