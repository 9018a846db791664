"""The entry point of the `beamtwin` command."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable

import typer

from beamtwin.config.errors import BeamtwinError

from .check import check_setup
from .console import run_console
from .demo.command import run_demo
from .design import search_designs
from .display import export_displays
from .evaluate import evaluate_model
from .export import export_model
from .generate import generate_dataset
from .history import print_history
from .import_ import import_data
from .init import init_config
from .machine import run_virtual_machine
from .models import manage_models
from .parmteqm import track_parmteqm
from .predict import predict_outputs
from .retrain import retrain_model
from .run import run_agent
from .scan import scan_architectures
from .simulate import simulate_table
from .train import train_model

GC_THRESHOLD = 100_000  # allocations between collections; at 700, collections take 20 % of the startup time

app = typer.Typer(
    help="Live surrogate predictions and operator-approved tuning for EPICS accelerators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {  # in the order of `--help`
    "demo": run_demo,
    "run": run_agent,
    "machine": run_virtual_machine,
    "check": check_setup,
    "console": run_console,
    "display": export_displays,
    "history": print_history,
    "init": init_config,
    "simulate": simulate_table,
    "generate": generate_dataset,
    "train": train_model,
    "predict": predict_outputs,
    "evaluate": evaluate_model,
    "scan": scan_architectures,
    "design": search_designs,
    "parmteqm": track_parmteqm,
    "import": import_data,
    "retrain": retrain_model,
    "models": manage_models,
    "export": export_model,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def _skip_final_collection() -> None:
    """Freeze the heap at exit, which saves the 0.3 s of collecting torch's objects.

    torch's optimisers and exporters import triton, which reports each uncollected object as a leak on stderr.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line, and convert expected errors to a one-line message and a non-zero exit status."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("beamtwin").setLevel(logging.INFO)
    try:
        app(prog_name="beamtwin")
    except BeamtwinError as error:
        sys.exit(f"beamtwin: {error}")
    except OSError as error:
        sys.exit(f"beamtwin: {error.filename}: {error.strerror}" if error.filename else f"beamtwin: {error}")
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)):
            raise
        cause = str(error).partition("\n")[0]
        sys.exit(f"beamtwin: the GPU failed ({cause}); set CUDA_VISIBLE_DEVICES= to use the CPU")
