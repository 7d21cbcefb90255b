import json
import shutil
import tarfile

import pytest

import miniature
from miniature import COMMIT
from sandbox import snapshot, write

pytestmark = pytest.mark.slow


def checked_out(fork):
    files = snapshot(fork.root / "upstream")
    return {
        path: content.decode()
        for path, content in files.items()
        if not path.startswith(".git/") and path != ".git"
    }


def gitlink(fork, root=None):
    return fork.git("ls-files", "--stage", "upstream", cwd=root or fork.root).split()[:2]


def test_upstream_is_the_archive_without_generated_files(fork):
    fork.run("sync")
    upstream = fork.root / "upstream"
    assert checked_out(fork) == miniature.VLLM
    assert (upstream / "vllm/launch.sh").stat().st_mode & 0o100
    assert fork.git("ls-files", "vllm/hidden.py", cwd=upstream) == "vllm/hidden.py\n"
    assert gitlink(fork) == ["160000", COMMIT]
    assert fork.git("submodule", "status", cwd=fork.root)[1:] == f"{COMMIT} upstream\n"


def test_a_sha256_repository_gets_a_checkout_and_no_gitlink(fork):
    shutil.rmtree(fork.root / ".git")
    fork.git("init", "-q", "--object-format=sha256", cwd=fork.root)
    fork.release("1.1.0", {"vllm/new.py": "new = 1\n"})

    fork.run("sync")
    assert checked_out(fork) == miniature.VLLM
    fork.run("rebase")
    fork.git("add", "--all", cwd=fork.root)

    assert "vllm/new.py" in checked_out(fork)
    assert gitlink(fork) == []
    assert "in a SHA-256 repository" in fork.run("sync", "--check").stderr
    assert "vllm-fork sync" not in fork.run("status").stdout


def test_a_recursive_clone_fetches_nothing_until_sync(fork):
    fork.run("sync")
    fork.commit("Start", {}, cwd=fork.root)
    clone = fork.folder / "clone"
    # Any attempt to reach the URL in .gitmodules fails before it leaves the machine.
    fork.git(
        "clone",
        "--recursive",
        fork.root,
        clone,
        cwd=fork.folder,
        env={"GIT_ALLOW_PROTOCOL": "file"},
    )
    assert not any((clone / "upstream").iterdir())
    write(clone, {".gitignore": "uncommitted work\n"})

    fork.run("-C", clone, "sync", "--check")
    fork.run("-C", clone, "sync", "--force")

    assert (clone / "upstream/vllm/engine.py").exists()
    assert fork.git("status", "--porcelain", cwd=clone) == " M .gitignore\n"


def test_after_the_pin_moves_pull_works_and_sync_repairs_the_gitlink(fork):
    fork.run("sync")
    fork.commit("Start", {}, cwd=fork.root)
    clone = fork.folder / "clone"
    fork.git("clone", fork.root, clone, cwd=fork.folder)
    fork.run("-C", clone, "sync")
    source = fork.source()
    fork.commit("Newer", {"vllm/new.py": "", "vllm/cli.py": None}, cwd=source)
    newer = fork.git("rev-parse", "HEAD", cwd=source).strip()
    fork.pin_to_git(source, newer)
    fork.run("sync")
    fork.commit("Move the pin", {}, cwd=fork.root)

    fork.git("pull", "-q", cwd=clone)
    fork.git("commit", "-qam", "This puts the old gitlink back", cwd=clone)
    assert gitlink(fork, clone) == ["160000", COMMIT]
    assert f"the gitlink is {COMMIT}" in fork.fails("-C", clone, "sync", "--check", status=1)

    fork.run("-C", clone, "sync")
    assert gitlink(fork, clone) == ["160000", newer]
    assert (clone / "upstream/vllm/new.py").exists()
    assert not (clone / "upstream/vllm/cli.py").exists()


@pytest.mark.parametrize("by", ["tag", "commit"])
def test_git_remote(fork, by):
    source = fork.source()
    fork.commit("Second", {"README.md": "About vLLM, again\n"}, cwd=source)
    fork.git("tag", "-a", "-m", "Release", "v1", cwd=source)
    pinned = fork.git("rev-parse", "HEAD", cwd=source).strip()
    fork.commit("Later", {"vllm/later.py": ""}, cwd=source)
    # The user's transport settings count. Version 0 of the protocol hands out refs only.
    settings = f'[url "file://{source}"]\ninsteadOf = mirror:vllm\n'
    write(fork.folder, {"home/.gitconfig": settings + "[protocol]\nversion = 0\n" * (by == "tag")})
    fork.pin_to_git("mirror:vllm", pinned, rev="v1" if by == "tag" else None)
    fork.add_patch("one", {"vllm/cli.py": "patched = True\n"})

    fork.run("sync")
    assert checked_out(fork) == miniature.VLLM | {"README.md": "About vLLM, again\n"}
    assert gitlink(fork) == ["160000", pinned]

    shutil.rmtree(source)
    fork.run("edit")
    fork.commit("Two", {"vllm/two.py": "two = 2\n"})
    assert "added patchset/vllm/two.patch" in fork.run("export").stdout


def test_git_remote_without_the_commit(fork):
    fork.pin_to_git(fork.source(), "c" * 40)
    assert f"Cannot fetch {'c' * 40}" in fork.fails("sync")
    assert not (fork.root / "upstream").exists()


@pytest.mark.parametrize("committed", [False, True])
def test_changes_in_upstream_survive_until_forced(fork, committed):
    fork.run("sync")
    upstream, changes = fork.root / "upstream", {"vllm/cli.py": "mine\n", "notes.txt": "mine\n"}
    fork.commit("Mine", changes, cwd=upstream) if committed else write(upstream, changes)
    assert "--force" in fork.fails("sync")
    assert checked_out(fork) == miniature.VLLM | changes
    said = fork.run("sync", "--force").stderr
    assert checked_out(fork) == miniature.VLLM
    (copy,) = fork.root.glob(".git/vllm-fork/discarded/*")
    assert copy.name in said
    fork.git("apply", copy, cwd=upstream)
    assert checked_out(fork) == miniature.VLLM | changes


def test_a_foreign_folder_is_left_alone(fork):
    write(fork.root, {"upstream/notes.txt": "mine"})
    assert "is not a git checkout" in fork.fails("sync", "--force")
    assert checked_out(fork) == {"notes.txt": "mine"}


def test_a_fork_that_is_not_a_repository_leaves_an_enclosing_one_alone(fork):
    shutil.move(fork.root / ".git", fork.folder / ".git")
    fork.run("sync")
    assert checked_out(fork) == miniature.VLLM
    assert fork.git("ls-files", cwd=fork.folder) == ""
    assert json.loads(fork.run("status", "--json").stdout)["upstream"]["problems"] == []


def test_a_linked_worktree_gets_its_own_checkout(fork):
    fork.run("sync")
    fork.commit("Start", {}, cwd=fork.root)
    linked = fork.folder / "linked"
    fork.git("worktree", "add", linked, cwd=fork.root)
    fork.run("-C", linked, "sync")
    assert (linked / "upstream/setup.py").exists()
    assert fork.git("status", "--porcelain", cwd=linked) == ""
    assert fork.git("status", "--porcelain", cwd=fork.root) == ""


@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("vllm-1.0.0/../escaped", None),
        ("/escaped", None),
        ("vllm-1.0.0/.git/config", None),
        ("vllm-1.0.0/vllm/link", "../../escaped"),
    ],
)
def test_an_archive_member_cannot_leave_its_tree(fork, name, link):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    archive = miniature.source_archive("vllm-1.0.0", miniature.VLLM, [member])
    fork.publish(miniature.SOURCE_NAME, archive)
    message = fork.fails("sync")
    assert name in message
    assert "outside its source tree" in message
    assert not (fork.root / "upstream").exists()
