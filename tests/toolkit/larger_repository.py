"""A company's repository, with a submodule of its own, in which forks are sub-folders."""

import shutil

from sandbox import write

LOCAL_SUBMODULES = {"GIT_ALLOW_PROTOCOL": "file"}


class LargerRepository:
    def __init__(self, fork):
        self.fork, self.top = fork, fork.folder / "company"
        library = fork.folder / "library"
        for folder in (library, self.top):
            fork.git("init", "-q", "-b", "main", folder, cwd=fork.folder)
            fork.commit("Start", {"README": "One\n", "app.py": "one = 1\n"}, cwd=folder)
        self.git("submodule", "add", library, "upstream")
        self.save()

    def git(self, *args, cwd=None):
        return self.fork.git(*args, cwd=cwd or self.top, env=LOCAL_SUBMODULES)

    def save(self):
        self.git("add", "--all")
        self.git("commit", "-qm", "More", "--allow-empty")

    def take(self, path):
        """Move the sandbox's fork here without its history, and have the sandbox follow it."""
        sandbox = getattr(self.fork, "sandbox", self.fork)
        for name in (".git", "upstream"):
            shutil.rmtree(sandbox.root / name, ignore_errors=True)
        (self.top / path).parent.mkdir(parents=True, exist_ok=True)
        sandbox.root = sandbox.root.rename(self.top / path)
        sandbox.patchset, sandbox.work = sandbox.root / "patchset", sandbox.root / "work/vllm"

    def start_other_work(self):
        write(self.top, {"README": "Staged\n", "app.py": "unstaged = 1\n", "notes": "Untracked\n"})
        self.git("add", "README")

    def state(self):
        """All of the repository that a fork's commands have no business with."""
        files = (".gitmodules", ".git/config", ".gitignore", "README", "app.py", "notes")
        contents = {name: (self.top / name).read_text() for name in files if self.has(name)}
        return contents, self.git("ls-files", "--stage"), self.git("submodule", "status")

    def has(self, name):
        return (self.top / name).exists()

    def check_a_clone(self):
        """What a colleague does who never runs vllm-fork."""
        shutil.rmtree(clone := self.fork.folder / "colleague", ignore_errors=True)
        self.git("clone", "-q", "--recursive", self.top, clone)
        self.git("submodule", "update", "--init", "--checkout", cwd=clone)
        self.git("reset", "-q", "--hard", "--recurse-submodules", cwd=clone)
        listing = self.git("ls-files", "--stage", cwd=clone)
        assert [row.split()[-1] for row in listing.splitlines() if "160000 " in row] == ["upstream"]
        assert ".vllm-fork" not in listing
