"""Validation of the arguments of `Predictor`."""

import pytest

import cvunet
from cvunet.core.errors import CVUNetError


def test_predictor_warns_about_unused_step_size_and_rejects_unknown_device(caplog):
    cvunet.Predictor(step_size=0.5, lazy=True)
    assert "step_size=0.5 has no effect" in caplog.text
    with pytest.raises(CVUNetError, match="gpu"):
        cvunet.Predictor(device="gpu", lazy=True)
