"""Commands that train one fold or a whole study."""

import os

from cvunet.cli import common
from cvunet.cli.common import (
    DATASET_HELP,
    POSITIVE_INT,
    Arguments,
    Parser,
    define_command,
    get_options,
)
from cvunet.core.errors import CVUNetError

TRAINER_HELP = "CVUNetTrainer, UNetTrainer, VNetTrainer, UNETRTrainer, SwinUNETRTrainer or a plugin"
CONFIG_HELP = "3d_fast (for CPUs) or 3d_fullres (for GPUs)"


def _add_training_options(parser: Parser) -> None:
    common.add_plans_option(parser)
    add_budget = parser.add_mutually_exclusive_group().add_argument
    add_budget("--epochs", type=POSITIVE_INT, help="epoch count (default: from the plans)")
    help_text = "time budget of a fold's whole schedule, including validation"
    add_budget("--minutes", type=common.POSITIVE_FLOAT, help=help_text)
    parser.add_argument("--seed", type=common.SEED, help="seeds weights and patches (default: 0)")


def _create_train_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_train",
        "Train one fold of a planned dataset.",
        "MyStudy 3d_fast all --minutes 5",
        "MyStudy 3d_fullres 0 -tr SwinUNETRTrainer -num_gpus 4",
        "Aneurysms 3d_cascade all --minutes 20",
    )
    add = parser.add_argument
    add("dataset", help=DATASET_HELP)
    add("configuration", help=f"{CONFIG_HELP}; 3d_cascade for aneurysms")
    add("fold", help="0 to 3, or 'all' to train on every case (a cascade holds out 10%%)")
    add("-tr", dest="trainer", help=f"{TRAINER_HELP}; a cascade uses AneurysmCascadeTrainer")
    _add_training_options(parser)
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--c", dest="resume", action="store_true", help="resume from the latest checkpoint")
    add_mode("--val", action="store_true", help="only predict and score the validation cases")
    common.add_overwrite_option(
        parser, "replace a trained fold; with --val, its validation results"
    )
    add("--val_best", action="store_true", help="no effect; validation uses the best checkpoint")
    add("--npz", action="store_true", help="also save the validation cases' probabilities")
    add("-pretrained_weights", metavar="PATH", help="initialize from a model or a weights file")
    add("--vessel-model", metavar="MODEL", help="derive a cascade's candidates from this model")
    common.add_device_option(parser)
    help_text = "use torch.compile; compilation takes minutes"
    add("--compile", dest="compiled", action="store_true", help=help_text)
    add("-num_gpus", type=POSITIVE_INT, default=1, metavar="N", help="train in N processes")
    add("-o", dest="output", metavar="MODEL", help="model directory (default: in cvunet_results)")
    common.add_workers_option(parser)
    return parser


@define_command(_create_train_parser)
def run_train(arguments: Arguments) -> int:
    """Run `cvunet_train`, in this process or in one process per rank."""
    if arguments.num_gpus > 1 and "WORLD_SIZE" not in os.environ and not arguments.val:
        return _launch_ranks(arguments)
    common.configure_allocator()
    from cvunet.runtime.launch import exit_with_launcher

    exit_with_launcher()
    from cvunet.workflows.train import resolve_model_directory, train

    if arguments.val:
        model = resolve_model_directory(
            arguments.dataset,
            arguments.configuration,
            trainer=arguments.trainer,
            plans=arguments.plans,
            output=arguments.output,
        )
    else:
        model = train(**get_options(arguments, exclude=["val", "val_best", "npz", "num_gpus"]))
    if common.is_main_process() and (arguments.val or (arguments.npz and arguments.fold != "all")):
        from cvunet.workflows.out_of_fold import validate_fold

        validate_fold(
            arguments.dataset,
            model,
            arguments.fold,
            probabilities=arguments.npz,
            device=arguments.device,
            overwrite=arguments.overwrite,
        )
    return 0


def _launch_ranks(arguments: Arguments) -> int:
    from cvunet.runtime.devices import DeviceContext
    from cvunet.runtime.launch import train_on_ranks

    if arguments.device not in ("cpu", "cuda", None):
        raise CVUNetError(
            f"With -num_gpus, -device must be cuda or cpu, got '{arguments.device}'. Select GPUs "
            "with CUDA_VISIBLE_DEVICES."
        )
    if arguments.device != "cpu":
        DeviceContext.select(f"cuda:{arguments.num_gpus - 1}")  # raises if there are too few GPUs
    return train_on_ranks(arguments.argv, arguments.num_gpus)


def _create_study_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_study",
        "Train every fold of every trainer, predict the test cases, evaluate and compare.\n"
        "Run it again to resume after an interruption.",
        "CSD -tr UNetTrainer VNetTrainer UNETRTrainer SwinUNETRTrainer --recipe paper -o study",
    )
    add = parser.add_argument
    add("dataset", help=DATASET_HELP)
    add("-tr", dest="trainers", nargs="+", required=True, metavar="TRAINER", help=TRAINER_HELP)
    common.add_output_option(parser)
    add("-c", dest="configuration", default="3d_fullres", metavar="CONFIG", help=CONFIG_HELP)
    add("-f", dest="folds", nargs="+", metavar="FOLD", help="default: every numbered fold")
    _add_training_options(parser)
    add("-device", dest="devices", nargs="+", help="one fold per device (default: every GPU)")
    return parser


@define_command(_create_study_parser)
def run_study_command(arguments: Arguments) -> None:
    """Run `cvunet_study`."""
    common.configure_allocator()
    from cvunet.workflows.study import run_study

    run_study(**get_options(arguments))
