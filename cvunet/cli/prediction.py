"""Commands that predict, ensemble and postprocess masks, and that select and export models."""

from typing import TYPE_CHECKING

from cvunet.cli import common
from cvunet.cli.common import (
    DATASET_HELP,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    Arguments,
    Parser,
    define_command,
    get_options,
)
from cvunet.core.errors import CVUNetError

if TYPE_CHECKING:
    from cvunet.core.plans import PostprocessingStep
    from cvunet.inference.predictor import Predictor

STEP_HELP = "smooth, fill_holes, split, remove_small or join, each as NAME[:SIZE[:LABEL]]"


def _parse_steps(texts: list[str] | None) -> "list[PostprocessingStep] | None":
    from pydantic import ValidationError

    from cvunet.core.plans import PostprocessingStep

    def parse_step(text: str) -> PostprocessingStep:
        fields = zip(("name", "size", "label"), text.split(":", 2), strict=False)
        try:
            return PostprocessingStep.model_validate({key: value for key, value in fields if value})
        except ValidationError:
            raise CVUNetError(
                f"--steps must be {STEP_HELP}, with an odd SIZE for smooth; got '{text}'."
            ) from None

    return None if texts is None else [parse_step(text) for text in texts if text != "none"]


def _add_checkpoint_options(parser: Parser) -> None:
    add = parser.add_argument
    add("-f", dest="folds", nargs="+", metavar="FOLD", help="default: every finished fold")
    add("-chk", dest="checkpoint", help="best, final or latest (default: best, else final)")


def _create_predict_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_predict",
        "Segment scans. Each mask is OUT/CASE.nii.gz, on its scan's grid.\n"
        "An aneurysm model also writes CASE.findings.json, CASE.mrk.json and CASE.html.",
        "-i scans -o masks",
        "-i scans -o masks -d MyStudy",
        "-i scan.nii.gz -o masks -m model_directory --tta",
        "-i exported_study -o results -d MyStudy --series 5 --dicom",
    )
    add = parser.add_argument
    help_text = "a scan, a DICOM study, or a directory of them"
    add("-i", dest="input", required=True, metavar="IN", help=help_text)
    common.add_output_option(parser)
    add_model_source = parser.add_mutually_exclusive_group().add_argument
    help_text = "one or more model directories (default: bundled, for bright-blood MRA)"
    add_model_source("-m", dest="models", nargs="+", metavar="MODEL", help=help_text)
    add_model_source("-d", dest="dataset", help="use this dataset's best model, else its only one")
    add("-c", dest="configuration", metavar="CONFIG", help="with -d: select by configuration")
    add("-tr", dest="trainer", help="with -d: select by trainer")
    common.add_plans_option(parser, default=None)
    _add_checkpoint_options(parser)
    add_mirroring = parser.add_mutually_exclusive_group().add_argument
    add_mirroring("--tta", action="store_true", help="average over flips; up to 8 times slower")
    add_mirroring("--disable_tta", action="store_true", help="no effect; TTA is off by default")
    help_text = "window stride as a fraction of the window size (the compact network uses none)"
    add("-step_size", type=common.POSITIVE_FRACTION, help=help_text)
    help_text = f"postprocessing instead of the model's: none, or {STEP_HELP}"
    add("--steps", nargs="+", metavar="STEP", help=help_text)
    add("--cutoff", type=common.FRACTION, help="minimum score of a finding (default: the model's)")
    add("--save_probabilities", action="store_true", help="also write OUT/CASE.npz")
    common.add_series_option(parser)
    add("--dicom", action="store_true", help="also write CASE.seg.dcm and .sr.dcm for DICOM input")
    add("--continue_prediction", action="store_true", help="skip cases whose masks are up to date")
    add("-num_parts", type=POSITIVE_INT, default=1, metavar="N", help="split cases among N runs")
    add("-part_id", type=NON_NEGATIVE_INT, default=0, help="this run's index, from 0 to N-1")
    common.add_device_option(parser)
    help_text = "number of scans to prefetch (default: 1)"
    add("-np", "-npp", dest="workers", type=NON_NEGATIVE_INT, default=1, help=help_text)
    add("-nps", type=NON_NEGATIVE_INT, metavar="N", help="no effect; one thread writes the results")
    return parser


def _create_predictor(arguments: Arguments) -> "Predictor":
    from cvunet.workflows.model_selection import select_models

    filters = arguments.trainer, arguments.plans, arguments.configuration
    models, selection = arguments.models, None
    if arguments.dataset is not None:
        models, selection = select_models(arguments.dataset, *filters)
    # nnU-Net's command lines name the default plans, so `-p default` is accepted without -d.
    elif any(name not in (None, "default") for name in filters):
        raise CVUNetError("-c, -tr and -p select among a dataset's models. Add -d, or remove them.")
    from cvunet.inference.predictor import Predictor

    steps = _parse_steps(arguments.steps)
    return Predictor(
        models,
        folds=arguments.folds or (selection.folds if selection else None),
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        float32=arguments.float32,
        tta=arguments.tta,
        step_size=arguments.step_size,
        postprocessing=selection.postprocessing if selection and steps is None else steps,
        cutoff=arguments.cutoff,
        lazy=True,
    )


@define_command(_create_predict_parser)
def run_predict(arguments: Arguments) -> None:
    """Run `cvunet_predict`. Fail after the last case if any case has failed."""
    common.configure_allocator()
    predictor = _create_predictor(arguments)
    from cvunet.workflows.predict import predict_folder

    result = predict_folder(
        predictor,
        arguments.input,
        arguments.output,
        save_probabilities=arguments.save_probabilities,
        continue_prediction=arguments.continue_prediction,
        series=arguments.series,
        dicom=arguments.dicom,
        num_parts=arguments.num_parts,
        part_id=arguments.part_id,
        overwrite=arguments.overwrite,
        workers=arguments.workers,
    )
    if result.failed:
        # Without --quiet, each cause has been logged already.
        causes = "".join(f"\n  - {error}" for error in result.failed.values() if arguments.quiet)
        raise CVUNetError(f"Prediction failed for: {', '.join(result.failed)}.{causes}")


def _create_find_best_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_find_best_configuration",
        "Select the best model or ensemble, and its postprocessing, on out-of-fold predictions.",
        "MyStudy",
        "MyStudy -p default lower_rate --disable_ensembling",
    )
    add = parser.add_argument
    add("dataset", help=DATASET_HELP)
    help_text = "rank only these (default: all)"
    add("-c", dest="configurations", nargs="+", metavar="CONFIG", help=help_text)
    add("-tr", dest="trainers", nargs="+", metavar="TRAINER", help=help_text)
    add("-p", "--recipe", dest="plans", nargs="+", type=common.parse_plans_name, help=help_text)
    add("--disable_ensembling", dest="ensembles", action="store_false", help="rank single models")
    add("-device", help="computes the out-of-fold probabilities that are not saved yet")
    common.add_workers_option(parser)
    common.add_overwrite_option(parser)
    return parser


@define_command(_create_find_best_parser)
def run_find_best_configuration(arguments: Arguments) -> None:
    """Run `cvunet_find_best_configuration`."""
    from cvunet.workflows.find_best_configuration import find_best_configuration

    find_best_configuration(**get_options(arguments))


def _create_ensemble_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_ensemble",
        "Average the probabilities that cvunet_predict wrote with --save_probabilities.",
        "-i masks_unet masks_swin -o masks_both",
    )
    add = parser.add_argument
    add("-i", dest="inputs", nargs="+", required=True, metavar="DIR", help="prediction directories")
    common.add_output_option(parser)
    add("--save_probabilities", "--save_npz", action="store_true", help="also write OUT/CASE.npz")
    common.add_workers_option(parser)
    return parser


@define_command(_create_ensemble_parser)
def run_ensemble(arguments: Arguments) -> None:
    """Run `cvunet_ensemble`."""
    from cvunet.workflows.ensemble import ensemble

    ensemble(**get_options(arguments))


def _create_postprocess_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_postprocess",
        "Apply postprocessing steps to each label of each mask.",
        "-i masks -o cleaned --recipe paper",
        "-i masks -o cleaned --steps join:5 remove_small:20",
    )
    add = parser.add_argument
    add("-i", dest="input", required=True, metavar="DIR", help="a mask or a directory of masks")
    common.add_output_option(parser)
    common.add_plans_option(parser)
    add("-d", dest="dataset", help="use the steps that cross-validation selected for this dataset")
    add("--steps", nargs="+", metavar="STEP", help=STEP_HELP)
    common.add_workers_option(parser)
    return parser


@define_command(_create_postprocess_parser)
def run_postprocess(arguments: Arguments) -> None:
    """Run `cvunet_postprocess`."""
    from cvunet.workflows.postprocess import postprocess

    options = get_options(arguments, exclude=["input", "plans", "steps"])
    steps = _parse_steps(arguments.steps)
    postprocess(arguments.input, recipe=arguments.plans, steps=steps, **options)


def _create_export_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_export",
        "Write a model's network as ONNX, and a JSON description of its preprocessing.",
        "-m model_directory -o vessels.onnx",
    )
    add = parser.add_argument
    help_text = "a model directory (default: bundled)"
    add("-m", dest="model_folder", default="bundled", metavar="MODEL", help=help_text)
    add("-o", dest="output", required=True, metavar="FILE.onnx", help="also writes FILE.onnx.json")
    _add_checkpoint_options(parser)
    common.add_overwrite_option(parser)
    return parser


@define_command(_create_export_parser)
def run_export(arguments: Arguments) -> None:
    """Run `cvunet_export`."""
    from cvunet.workflows.export import export_onnx

    export_onnx(**get_options(arguments))
