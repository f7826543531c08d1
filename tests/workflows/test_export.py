import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.inference.model_directory import ModelDirectory


def run_onnx(path, image, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(path).run(None, {"image": image})


def test_onnx_matches_network_probabilities_at_other_sizes(monkeypatch, capfd):
    description = cvunet.export_onnx("bundled", "vessels.onnx")
    assert capfd.readouterr() == ("", "")
    assert json.loads(Path("vessels.onnx.json").read_text("utf-8")) == json.loads(
        json.dumps(description)
    )
    assert "local signal" in " ".join(description["preprocessing_steps"])
    assert str(Path(cvunet.__file__).parent).encode() not in Path("vessels.onnx").read_bytes()
    model = ModelDirectory.open("bundled")
    network = model.load_network(model.find_weights()["all"]).eval()
    for multiples in ((1, 2, 3), (6, 3, 4)):
        shape = np.multiply(multiples, description["input"]["sides_are_multiples_of"])
        image = np.random.default_rng(0).normal(0, 0.1, (1, 1, *shape)).astype(np.float32)
        image[..., 3:6, 4:7, :] += 3
        (actual,) = run_onnx("vessels.onnx", image, monkeypatch)
        expected = network(torch.from_numpy(image)).softmax(dim=1).detach().numpy()
        assert 0 < (expected[:, 1] > 0.5).mean() < 0.2
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_export_rejects_other_suffix():
    with pytest.raises(CVUNetError, match=r"ends in \.onnx"):
        cvunet.export_onnx("bundled", "model.json")
