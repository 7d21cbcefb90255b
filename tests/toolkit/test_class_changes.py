"""The report names what upstream did to a class that a patch edits."""

import pytest

MIXER = '''\
class Mixer:
    def name(self):
        """What it is called."""
        return "mixer"

    def size(self):
        return 3

    def old(self): ...

    def speed(self):
        return 1

    def run(self, dough, salt):
        result = dough * 2
        return result


class Oven:
    heat = 1
'''


@pytest.mark.slow
def test_a_new_method_is_named_first_and_only_code_counts(fork):
    fork.release("1.1.0", {"vllm/mixer.py": MIXER})
    fork.run("rebase")
    fork.commit("Release", {"vllm/mixer.py": MIXER}, cwd=fork.source())
    fork.add_patch("salt", {"vllm/mixer.py": MIXER.replace("2\n", "2\n        result += salt\n")})
    later = MIXER.replace("2\n", "2\n        result += salt\n").replace('"mixer"', '"ours"')
    fork.add_patch("name", {"vllm/mixer.py": later})
    theirs = MIXER.replace("old(self): ...", "supports_salt(self):\n        return False")
    for old, new in ("return 3", "return 4"), ("is called", "goes by"), ("heat = 1", "heat = 2"):
        theirs = theirs.replace(old, new)
    fork.release("1.2.0", {"vllm/mixer.py": theirs})

    check = fork.run("rebase", "--check")

    assert [line for line in check.stdout.splitlines() if "review:" in line] == [
        "    review:   in class Mixer, upstream added `supports_salt`; removed old; changed size "
        "(vllm/mixer.py)",
        "    review:   upstream also changed Mixer.name in vllm/mixer.py",
        "    review:   upstream changed other members of Mixer (see above)",
    ]
    assert check.stderr.endswith("built or tested. Next: `vllm-fork rebase --to 1.2.0`.\n")
