"""The priority of the options that a warm start inherits."""

import pytest

from plywise.config.run_config import RunConfig


@pytest.mark.parametrize(
    ("inherited_options", "expected_her"), [({"hidden_sizes": [4]}, True), ({"her": False}, False)]
)
def test_environment_default_applies_unless_the_option_is_inherited(
    inherited_options, expected_her
):
    config = RunConfig.from_options(
        "sac",
        "Pendulum-v1",
        {},
        use_preset=True,
        inherited_options=inherited_options,
        env_defaults={"her": True},
    )
    assert config.algorithm.her is expected_her
