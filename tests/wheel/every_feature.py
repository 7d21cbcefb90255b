"""Each feature of the real patchset builds alone. `make test-long` runs this file by name."""

from pathlib import Path

import pytest

from vllm_fork.build import wheel_info
from vllm_fork.patchset.fork import Fork

FEATURES = Fork.find(Path(__file__).parent).config().features


@pytest.mark.parametrize("feature", [*FEATURES, "none"])
def test_a_feature_builds_alone(feature, toolkit, tmp_path):
    wheel = Path(toolkit("build", "--only", feature, "--out", tmp_path))
    expected = [feature, *FEATURES[feature].needs] if feature in FEATURES else []
    assert wheel_info.read(wheel).features == sorted(expected)
    wheel.unlink()
