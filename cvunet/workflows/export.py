"""Export of a model's network as ONNX, with a description of its pre- and postprocessing."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

from cvunet import __version__
from cvunet.core import storage
from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Fold
from cvunet.core.storage import PathLike
from cvunet.datasets.manifest import Claim, OutputDirectory
from cvunet.datasets.provenance import Provenance
from cvunet.inference.model_directory import ModelDescription, ModelDirectory
from cvunet.inference.tasks import DETECTION
from cvunet.networks.compact import CompactUNet
from cvunet.networks.layers import copy_for_inference
from cvunet.preprocessing.description import describe_preprocessing


class ExportDescription(TypedDict):
    """The content of FILE.onnx.json: how to prepare the graph's input and read its outputs."""

    format_version: int
    made_by: str
    trainer: str
    triples: str
    input: dict[str, Any]
    preprocessing_steps: list[str]
    preprocessing: dict[str, Any]
    outputs: dict[str, str]
    label_value_of_each_class: dict[str, int]
    afterwards: str
    postprocessing: list[dict[str, Any]]
    folds: list[str]


class _FoldEnsemble(nn.Module):
    """The mean over `networks` of the probabilities of their first `output_count` outputs."""

    def __init__(self, networks: Sequence[nn.Module], output_count: int) -> None:
        super().__init__()
        self.networks, self.output_count = nn.ModuleList(networks), output_count

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = [network(image) for network in self.networks]
        by_fold = [result if isinstance(result, list | tuple) else [result] for result in results]
        return tuple(
            torch.stack([logits[index].softmax(dim=1) for logits in by_fold]).mean(dim=0)
            for index in range(self.output_count)
        )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Hide the exporter's internal warnings, such as those on operators that no network uses."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)


def export_onnx(
    model_folder: PathLike,
    output: PathLike,
    *,
    folds: Sequence[Fold] | None = None,
    checkpoint: str | None = None,
    overwrite: bool = False,
) -> ExportDescription:
    """Write a model's network as ONNX to `output`, and its description to `output` + ".json".

    Args:
        model_folder: A model directory, or "bundled".
        output: The path to write, ending in ".onnx".
        folds: The folds to average. None is every finished fold.
        checkpoint: "best", "final" or "latest". None is "best" if it exists, else "final".
        overwrite: Replace files that cvunet did not write, or that were edited.

    Returns:
        The description, which is also stored in the ONNX metadata under "cvunet".

    Raises:
        CVUNetError: If `output` has another suffix or may not be replaced, or the model or one of
            `folds` is missing or damaged.
    """
    path = Path(output)
    if path.suffix.lower() != ".onnx":
        raise CVUNetError(f"output must be a file name that ends in .onnx, got {path}.")
    model = ModelDirectory.open(model_folder)
    weights = model.find_weights(folds, checkpoint)
    claim = Claim([f"{path.name}.json", path.name], path.name)
    outputs = OutputDirectory(path.parent, "export", overwrite=overwrite)
    outputs.check_claims([claim])
    digest = storage.compute_digest(*map(storage.compute_file_digest, weights.values()))
    networks = [copy_for_inference(model.load_network(file)) for file in weights.values()]
    description = _describe_export(model.description, networks[0], list(weights))
    shape = 1, len(model.description.channels), *model.description.configuration.patch_size
    dynamic_shapes = None
    if strides := description["input"].get("sides_are_multiples_of"):
        dimensions = zip(strides, map(torch.export.Dim, "zyx"), strict=True)
        dynamic_shapes = [dict(enumerate((stride * size for stride, size in dimensions), start=2))]
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            _FoldEnsemble(networks, len(description["outputs"])).eval(),
            (torch.zeros(shape),),
            input_names=["image"],
            output_names=list(description["outputs"]),
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program
    # Node metadata contains file paths of the exporting machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props["cvunet"] = json.dumps(description)
    with outputs.open():
        storage.write_json(outputs.staging / f"{path.name}.json", description)
        storage.write_bytes(outputs.staging / path.name, program.model_proto.SerializeToString())
        outputs.commit(claim, Provenance(model=digest))
    log.info("Wrote %s, and its description to %s.json", path, path)
    return description


def _describe_export(
    model: ModelDescription, network: nn.Module, folds: list[str]
) -> ExportDescription:
    configuration = model.configuration
    size: dict[str, Any] = {"sides": configuration.patch_size}
    outputs = {"probabilities": "1 × classes × z × y × x"}
    classes = dict(zip(model.labels.names, model.labels.values, strict=True))
    decoding = "Interpolate linearly onto the scan's grid, and take the most probable class."
    if model.task is DETECTION:
        outputs = {"screening": "its peak is the candidate's score", **outputs}
        classes = {"background": 0, "aneurysm": 1}
        decoding = (
            "The input is one candidate on the arteries' skeleton. Finding the candidates, and "
            "merging their results into findings, is not part of this file."
        )
    elif isinstance(network, CompactUNet):
        size = {
            "sides_are_multiples_of": network.plan.total_stride.tolist(),
            "halo_for_tiles": network.compute_halo().tolist(),
        }
    else:
        size["window_step"] = configuration.window_step
    return {
        "format_version": storage.FORMAT_VERSION,
        "made_by": f"cvunet {__version__}. Research software, not a medical device.",
        "trainer": model.trainer,
        "triples": "z, y, x",
        "input": {"image": "float32, 1 × channels × z × y × x", "channels": model.channels, **size},
        "preprocessing_steps": describe_preprocessing(configuration.preprocessing),
        "preprocessing": configuration.preprocessing.model_dump(mode="json"),
        "outputs": outputs,
        "label_value_of_each_class": classes,
        "afterwards": decoding,
        "postprocessing": [step.model_dump() for step in configuration.postprocessing],
        "folds": folds,
    }
