"""Names of model directories."""

import pytest

from cvunet.core.paths import format_model_name, parse_model_name


@pytest.mark.parametrize("plans", ["default", "my__plans"])
def test_parse_model_name_inverts_format_model_name(plans):
    parts = "CVUNetTrainer", plans, "3d_fast"
    assert parse_model_name(format_model_name(*parts)) == parts
