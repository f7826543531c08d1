"""Self-configuring segmentation of brain vessels. Research software, not a medical device.

Each public name is imported on first access, so `import cvunet` loads neither NumPy nor torch.
Type checkers see the real imports instead of `__getattr__`, and so report a misspelled name.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.5.0.dev0"
__all__ = [
    "BatchResult",
    "CVUNetError",
    "Configuration",
    "DetectionResult",
    "Finding",
    "Grid",
    "InspectedCase",
    "LabelSet",
    "ModelSelection",
    "Plans",
    "PostprocessingStep",
    "Prediction",
    "Predictor",
    "Target",
    "Trainer",
    "Volume",
    "analyze",
    "compare",
    "ensemble",
    "evaluate",
    "evaluate_detection",
    "export_onnx",
    "find_best_configuration",
    "implant_dataset",
    "import_dataset",
    "inspect_dataset",
    "make_phantom_dataset",
    "plan_and_preprocess",
    "postprocess",
    "predict_folder",
    "run_study",
    "sample_size",
    "show_progress",
    "train",
]

if TYPE_CHECKING:
    from cvunet.core.console import show_progress
    from cvunet.core.errors import CVUNetError
    from cvunet.core.geometry import Grid, Volume
    from cvunet.core.labels import LabelSet
    from cvunet.core.plans import Configuration, Plans, PostprocessingStep
    from cvunet.evaluation.quality.case_inspection import InspectedCase
    from cvunet.evaluation.targets import Target
    from cvunet.evaluation.trial_statistics import sample_size
    from cvunet.inference.predictor import Prediction, Predictor
    from cvunet.io.findings import DetectionResult, Finding
    from cvunet.networks.trainers import Trainer
    from cvunet.workflows.analyze import analyze
    from cvunet.workflows.compare import compare
    from cvunet.workflows.ensemble import ensemble
    from cvunet.workflows.evaluate import evaluate
    from cvunet.workflows.evaluate_detection import evaluate_detection
    from cvunet.workflows.export import export_onnx
    from cvunet.workflows.find_best_configuration import find_best_configuration
    from cvunet.workflows.implant import implant_dataset
    from cvunet.workflows.import_dataset import import_dataset
    from cvunet.workflows.inspect_dataset import inspect_dataset
    from cvunet.workflows.model_selection import ModelSelection
    from cvunet.workflows.phantom import make_phantom_dataset
    from cvunet.workflows.plan_and_preprocess import plan_and_preprocess
    from cvunet.workflows.postprocess import postprocess
    from cvunet.workflows.predict import BatchResult, predict_folder
    from cvunet.workflows.study import run_study
    from cvunet.workflows.train import train
else:
    _NAMES_BY_MODULE = {
        "core.console": ["show_progress"],
        "core.errors": ["CVUNetError"],
        "core.geometry": ["Grid", "Volume"],
        "core.labels": ["LabelSet"],
        "core.plans": ["Configuration", "Plans", "PostprocessingStep"],
        "evaluation.quality.case_inspection": ["InspectedCase"],
        "evaluation.targets": ["Target"],
        "evaluation.trial_statistics": ["sample_size"],
        "inference.predictor": ["Prediction", "Predictor"],
        "io.findings": ["DetectionResult", "Finding"],
        "networks.trainers": ["Trainer"],
        "workflows.analyze": ["analyze"],
        "workflows.compare": ["compare"],
        "workflows.ensemble": ["ensemble"],
        "workflows.evaluate": ["evaluate"],
        "workflows.evaluate_detection": ["evaluate_detection"],
        "workflows.export": ["export_onnx"],
        "workflows.find_best_configuration": ["find_best_configuration"],
        "workflows.implant": ["implant_dataset"],
        "workflows.import_dataset": ["import_dataset"],
        "workflows.inspect_dataset": ["inspect_dataset"],
        "workflows.model_selection": ["ModelSelection"],
        "workflows.phantom": ["make_phantom_dataset"],
        "workflows.plan_and_preprocess": ["plan_and_preprocess"],
        "workflows.postprocess": ["postprocess"],
        "workflows.predict": ["BatchResult", "predict_folder"],
        "workflows.study": ["run_study"],
        "workflows.train": ["train"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"cvunet.{module}"), name)
        raise AttributeError(f"module 'cvunet' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
