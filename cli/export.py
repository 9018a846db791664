"""The `export` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ModelArgument


class ExportFormat(StrEnum):
    """The choices of `--format`."""

    onnx = "onnx"
    lume_torch = "lume-torch"


def export_model(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="FILE.onnx, or a directory for lume-torch.")],
    output_format: Annotated[
        ExportFormat | None, typer.Option("--format", help="Inferred from PATH by default.")
    ] = None,
) -> None:
    """Export a model to ONNX or lume-torch, after verifying that the export gives the same predictions."""
    output_format = output_format or _infer_format(out)

    from beamtwin import load_model
    from beamtwin.training.export.model_export import check_exportable, import_exporter, verify_export

    exporter_module = import_exporter(output_format)
    exporter_module.check_replaceable(out)
    loaded_model = load_model(model, "cpu")
    check_exportable(loaded_model)
    exported = exporter_module.Exporter(loaded_model)
    verification = verify_export(loaded_model, exported)
    exported.write(out)
    print(
        f"Wrote {loaded_model.manifest.version} to {out}, for {output_format}. On {verification.row_count} rows "
        f"it differs from beamtwin by at most {verification.max_error:.0e} of an output's spread."
    )


def _infer_format(path: Path) -> ExportFormat:
    if path.suffix.lower() == ".onnx":
        return ExportFormat.onnx
    if path.suffix and not path.is_dir():
        raise BeamtwinError(f"{path}: expected FILE.onnx or a directory for lume-torch; otherwise pass --format")
    return ExportFormat.lume_torch
