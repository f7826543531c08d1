"""Run cvunet_train as `python -m cvunet ARGUMENTS`, the form that `torchrun -m` requires."""

import sys

from cvunet.cli.training import run_train

sys.exit(run_train())
