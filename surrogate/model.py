"""The one interface to a model from any source: a network with its names, units, ranges and sample rows."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from beamtwin.config.columns import TableColumns, stack_columns
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest
from beamtwin.storage.model_directory import write_model

from .inference.batches import predict_in_chunks
from .inference.columns import build_columns
from .inference.evaluator import NetworkEvaluator
from .inference.single_row import predict_single_row
from .networks.base import Network
from .out_of_distribution import OutOfDistributionDetector
from .sources.directory import load_directory
from .sources.parts import export_tensors, restore_parts
from .sources.placeholder import create_placeholder
from .sources.registry import rebuild_network

if TYPE_CHECKING:
    import pandas as pd

VALIDATION_ROW_COUNT = 8


class Model(NetworkEvaluator):
    """An evaluator with a `sample` of training rows, which can be stored, and predicts from named columns."""

    def __init__(self, manifest: Manifest, network: Network, sample: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(manifest, network)
        self.sample = sample
        self._ood_detector_cache: list[OutOfDistributionDetector] = []  # shared with shallow copies

    @classmethod
    def from_directory(cls, directory: Path, device: str = "auto") -> Model:
        """Load the model in `directory` onto `device`: "auto", "cpu" or "cuda"."""
        return cls(*load_directory(directory, device))

    @classmethod
    def from_tensors(cls, manifest: Manifest, tensors: Mapping[str, NDArray[Any]], device: str) -> Model:
        """Copy a model to `device`, in any process, from its `manifest` and the result of `export_tensors`."""
        return cls(*restore_parts(partial(rebuild_network, manifest), manifest, tensors, device))

    @classmethod
    def create_placeholder(cls, config: Config) -> Model:
        """Return a model that predicts zeros, for a `config` that has no model."""
        return cls(*create_placeholder(config))

    def export_tensors(self) -> dict[str, NDArray[Any]]:
        """Return the weights and the training sample as contiguous numpy arrays."""
        return export_tensors(self.network, self.sample)

    def save(self, directory: Path) -> None:
        """Write the model to `directory`, and update `manifest` to the stored one."""
        if not self.network.is_storable:
            raise BeamtwinError(f"{directory}: a model directory can store only a registered model kind")
        self.manifest = write_model(directory, self.manifest, self.export_tensors())

    @property
    def is_placeholder(self) -> bool:
        """Whether the model predicts nothing, so that calibration alone provides the predictions."""
        return self.network.is_placeholder

    def has_sigma(self, output_name: str) -> bool:
        """Return whether the sigma of `output_name` estimates its error. If not, the uncertainty is unknown."""
        return self.network.has_sigma(list(self.manifest.outputs).index(output_name))

    @property
    def ood_detector(self) -> OutOfDistributionDetector:
        """The out-of-distribution detector, which is fitted to `sample` on first use."""
        if not self._ood_detector_cache:
            self._ood_detector_cache.append(OutOfDistributionDetector.from_sample(self.manifest, self.sample))
        return self._ood_detector_cache[0]

    @property
    def sample_arrays(self) -> dict[str, NDArray[Any]]:
        """The array inputs of the first sample row."""
        return {name: self.sample[name][:1] for name in self.manifest.array_inputs}

    def find_validation_error(self) -> str | None:
        """Return an error message if a prediction for the first sample rows is not finite, else None."""
        if self.is_placeholder:
            return None
        rows = np.array([self.sample[name][:VALIDATION_ROW_COUNT] for name in self.manifest.inputs], np.float64)
        predicted = self.bind_arrays(self.sample_arrays).predict_rows(rows.T.copy() if len(rows) else np.empty((1, 0)))
        if np.isfinite(predicted).all():
            return None
        return "the model gives no finite prediction for its own training rows"

    def find_array_problem(self, frames: Mapping[str, NDArray[Any]]) -> str | None:
        """Return why `frames`, one array for each array input, are invalid, faulty or unfamiliar; or None."""
        bound = self.bind_inspected_arrays({name: frames[name][None] for name in self.manifest.array_inputs})
        return bound.array_errors.get(0) or next((finding.reason for finding in bound.array_findings), None)

    def predict_columns(self, columns: TableColumns, with_arrays: bool = True) -> dict[str, NDArray[Any]]:
        """Return each output, and `<output>_sigma` for each scalar one, for every row of `columns`.

        An unknown sigma is NaN. Array outputs are included only if `with_arrays` is true.
        """
        manifest = self.manifest
        rows = stack_columns(columns.read_inputs(manifest.inputs, self.defaults).values(), columns.row_count)
        self.warn_of_extrapolation(rows)
        arrays: dict[str, NDArray[Any]] = {}
        if manifest.array_inputs or manifest.array_outputs:
            array_columns = {
                name: columns.require_array(name, spec, spec.shape) for name, spec in manifest.array_inputs.items()
            }
            means, sigmas, arrays = predict_in_chunks(self, rows, array_columns, with_arrays)
        else:
            means, sigmas = self.predict_reported_rows(rows)
        pairs = zip(means.T, sigmas.T, strict=True)
        return dict(zip(self.output_headers, chain.from_iterable(pairs), strict=True)) | arrays

    @overload
    def predict(self, rows: pd.DataFrame) -> pd.DataFrame: ...

    @overload
    def predict(self, rows: Mapping[str, ArrayLike]) -> dict[str, Any]: ...

    def predict(self, rows: Any) -> Any:
        """Return each output and `<output>_sigma` in the form of `rows`: numbers, arrays or a data frame.

        Inputs are matched to columns as in a data file, and an absent one takes its default. A single number or image
        is broadcast to every row.
        """
        if not isinstance(rows, Mapping):
            return self._predict_frame(rows)
        has_arrays = self.manifest.array_inputs or self.manifest.array_outputs
        if not has_arrays and all(isinstance(value, float | int) for value in rows.values()):
            with suppress(OverflowError):  # an integer that overflows a float, which is rejected below
                return predict_single_row(self, rows)
        columns, is_one_row = build_columns(rows, self.manifest)
        predictions = self.predict_columns(columns)
        if not is_one_row:
            return predictions
        return {key: column.item() if column.ndim == 1 else column[0] for key, column in predictions.items()}

    def _predict_frame(self, frame: object) -> pd.DataFrame:
        import pandas as pd  # deferred: slow to import

        if not isinstance(frame, pd.DataFrame):
            raise BeamtwinError(f"predict takes a mapping or a data frame, not a {type(frame).__name__}")
        if len(duplicates := frame.columns[frame.columns.duplicated()]):
            raise BeamtwinError(f"predict: several columns are called '{duplicates[0]}'; rename or drop one")
        values = {header: list(column) if column.dtype == object else column for header, column in frame.items()}
        predicted = self.predict_columns(build_columns(values, self.manifest, len(frame))[0])
        cells = {key: column if column.ndim == 1 else list(column) for key, column in predicted.items()}
        return pd.DataFrame(cells, index=frame.index)
