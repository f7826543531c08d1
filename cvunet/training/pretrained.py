"""Finding, checking and loading pretrained weights."""

import logging
import pickle
import re
from pathlib import Path

import torch
from torch import nn

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Fold
from cvunet.inference.model_directory import DESCRIPTION_FILE, ModelDescription, ModelDirectory
from cvunet.runtime.checkpoints import extract_network_weights, read_tensors

type Weights = dict[str, torch.Tensor]

# Weights that match less than this fraction of the network's parameters are rejected.
MIN_MATCHED_FRACTION = 0.5
_DECODER_KEY = re.compile(r"^(upsample|decoder)\.(\d+)\.")
_ENCODER_KEY = re.compile(r"^(encoder)\.(\d+)\.")
_STATE_DICT_KEYS = ("state_dict", "model", "network_weights", "net")


def find_pretrained(source: Path, description: ModelDescription, fold: Fold) -> Path:
    """Return the weights file that `source` names. In a model directory, prefer the same `fold`.

    Warn if its model used other preprocessing than `description`, and raise `CVUNetError` if it was
    trained on the validation cases of `fold`.
    """
    if source.is_dir():
        is_fold = (source.parent / DESCRIPTION_FILE).is_file()
        model = ModelDirectory.open(source.parent if is_fold else source)
        paths = model.find_weights([source.name.removeprefix("fold_")] if is_fold else None)
        source = paths.get(str(fold)) or paths.get("all") or next(iter(paths.values()))
    if not source.is_file():
        raise CVUNetError(f"{source} does not exist. Specify a model directory or a weights file.")
    if not (source.parent.parent / DESCRIPTION_FILE).is_file():
        return source
    trained = ModelDirectory.open(source.parent.parent).description
    is_other_fold = fold != "all" and source.parent.name != f"fold_{fold}"
    if trained.dataset == description.dataset and is_other_fold:
        raise CVUNetError(
            f"{source} was trained on cases that fold {fold} validates on, which would inflate the "
            f"validation scores. Use weights of fold {fold}, or train fold 'all'."
        )
    planned, used = description.configuration.preprocessing, trained.configuration.preprocessing
    if keys := ", ".join(key for key, value in used if value != getattr(planned, key)):
        log.warning(
            f"Training uses the preprocessing of the plans, which differs from the pretrained "
            f"model's in {keys}. To use the model's, copy `preprocessing` and `network` from its "
            f"{DESCRIPTION_FILE} into the plans."
        )
    return source


def load_pretrained(network: nn.Module, source: Path) -> None:
    """Load the tensors of `source` whose name and shape match into `network`.

    Other layers, such as a head for different labels, keep their random initialization.
    """
    target, weights = network.state_dict(), _read_weights(source)
    # An extra coarse level shifts the decoder's indices, and an extra fine level the encoder's.
    matches = [_match_weights(weights, target, key) for key in (_DECODER_KEY, _ENCODER_KEY)]
    matched = max(matches, key=_count_values)
    if (fraction := _count_values(matched) / _count_values(target)) < MIN_MATCHED_FRACTION:
        raise CVUNetError(
            f"{source} matches only {fraction:.0%} of the network's weights. Use the trainer and "
            "the configuration that it was trained with."
        )
    network.load_state_dict(matched, strict=False)
    log.log(
        logging.INFO if len(matched) == len(weights) else logging.WARNING,
        f"Loaded {len(matched)} of the {len(weights)} pretrained tensors "
        f"({_count_values(matched) / _count_values(weights):.1%} of their values). Of the planned "
        f"network's {len(target)} tensors, {len(target) - len(matched)} keep their random "
        "initialization.",
    )


def _match_weights(weights: Weights, target: Weights, level_key: re.Pattern[str]) -> Weights:
    """Return the `weights` that fit `target`, with `level_key` indices shifted to its depth."""
    shift = _count_levels(target) - _count_levels(weights)
    renamed = {
        level_key.sub(lambda match: f"{match[1]}.{int(match[2]) + shift}.", name): tensor
        for name, tensor in weights.items()
    }
    shapes = {name: tensor.shape for name, tensor in target.items()}
    return {name: tensor for name, tensor in renamed.items() if tensor.shape == shapes.get(name)}


def _count_levels(weights: Weights) -> int:
    return len({match[2] for match in map(_DECODER_KEY.match, weights) if match})


def _count_values(weights: Weights) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def _read_weights(source: Path) -> Weights:
    """Read a safetensors file, or a PyTorch file with a possibly nested `state_dict`."""
    if source.suffix == ".safetensors":
        tensors = read_tensors(source)[0]
        return extract_network_weights(tensors) or tensors
    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise CVUNetError(
            f"{source} is damaged, or contains pickled objects that could execute code. Save only "
            "the network's state_dict."
        ) from error
    if not isinstance(content, dict):
        raise CVUNetError(f"{source} contains no state_dict. Save the network's state_dict.")
    nested = (content[key] for key in _STATE_DICT_KEYS if isinstance(content.get(key), dict))
    tensors = {name: each for name, each in next(nested, content).items() if torch.is_tensor(each)}
    return {str(name).removeprefix("module."): tensor for name, tensor in tensors.items()}
