"""Calibrated single-row predictions of one model version."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import Prediction, Settings
from beamtwin.calibration.correction import Calibration
from beamtwin.calibration.observation_classifier import ExpectedObservation, ObservationClassifier
from beamtwin.config.array_types import FloatArray
from beamtwin.config.pvs import TrustState
from beamtwin.config.schema import Config
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.surrogate.inference.array_inspection import ArrayFinding
from beamtwin.surrogate.model import Model

from .backend import EstimatorRunner, InferenceBackend
from .encoded_arrays import Arrays, EncodedArrays, predict_array_outputs
from .installed_calibration import InstalledCalibration
from .outputs import OutputSelector
from .row_estimator import RowEstimate, RowEstimator
from .trust import TrustEvaluator
from .unknown_sigmas import UnknownSigmas


class Predictor:
    """A model with its calibration and array inputs. Rows are ordered as `input_names`, and results as `output_names`.

    Its attributes are read-only to other classes.
    """

    def __init__(self, config: Config, model: Model) -> None:
        self.manifest = model.manifest
        self.is_model_free = model.is_placeholder
        self.name = "no model" if model.is_placeholder else f"model {model.manifest.version}"
        self.input_names = list(model.manifest.inputs)
        self.input_specs = [config.inputs[name] for name in self.input_names]
        self.output_names = list(config.predicted_outputs)
        self.trust = TrustEvaluator(config, model.manifest)
        self._outputs = OutputSelector(model, self.output_names)
        self._output_indices = list(map(list(model.manifest.outputs).index, self.output_names))
        self.backend = InferenceBackend(model)
        self._runner: InferenceBackend | EstimatorRunner = self.backend
        self.context_error: str | None = None
        self.set_context_warning(None)
        self.set_calibration(None, None)
        self.encoding = EncodedArrays({})
        if config.array_inputs:
            self.invalidate_encoding()

    def set_calibration(
        self,
        calibration: Calibration | None,
        classifier: ObservationClassifier | None,
        unfitted_reason: str | None = None,
    ) -> None:
        """Install `calibration` and its `classifier`, or clear them with None. `unfitted_reason` lowers TRUST."""
        correction = calibration.correction if calibration else None
        self.calibration = InstalledCalibration(
            list(self.manifest.outputs), self.is_model_free, correction, classifier, unfitted_reason
        )
        self._unobserved_reason = self.trust.get_unobserved_reason(self.calibration)
        self._outputs = self._outputs.with_points(classifier.points if classifier else ())

    def set_context_error(self, error_message: str | None) -> None:
        """Refuse predictions with `error_message` while the context is unknown. None allows them again."""
        self.context_error = error_message

    def set_context_warning(self, warning: str | None) -> None:
        """Lower TRUST with `warning`, and disregard the model's sigmas. None means that it applies in this context."""
        self.trust.context_warning = warning
        self._unknown_sigmas = UnknownSigmas(self.backend.model, is_valid=not warning)

    def set_encoding(self, encoding: EncodedArrays) -> None:
        """Predict with the array inputs of `encoding`."""
        self.encoding = encoding

    def invalidate_encoding(self) -> None:
        """Replace `encoding` by a new pending one, so that an encoder at work sees that its result is stale."""
        self.encoding = EncodedArrays({}, error_message="the array inputs are not all read yet", is_pending=True)

    def copy_for_background(self) -> Predictor:
        """Return a snapshot for the background thread. On a GPU fault it raises, and the caller fails over."""
        predictor = copy(self)
        predictor._runner = self.backend.background_runner
        return predictor

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def is_slow(self) -> bool:
        """Whether sigmas take milliseconds, because each posterior sample tracks particles."""
        return bool(self.calibration.correction and self.manifest.array_inputs)

    @property
    def extra_sigma(self) -> FloatArray | None:
        """The sigma [model outputs] added in quadrature for drift, unusual arrays and missing sigmas, or None."""
        search_sigma = self._unknown_sigmas.get_search_sigma(self.calibration.correction)
        return _add_in_quadrature(
            self.calibration.drift_sigma, self._ood_array_sigma, self._array_noise_sigma, search_sigma
        )

    @property
    def _array_noise_sigma(self) -> FloatArray | None:
        return np.array(noise_sigma) if (noise_sigma := self.encoding.finding.noise_sigma) else None

    @property
    def _ood_array_sigma(self) -> FloatArray | None:
        """The least sigma of anomalous arrays. A wider one would hide a change of the beam from an accept."""
        anomaly = self.encoding.anomaly
        return ArrayFinding(1.0, anomaly.reason).compute_sigma(self.manifest) if anomaly else None

    @property
    def _excess_array_sigma(self) -> FloatArray | None:
        """The remainder of the sigma of anomalous arrays, beyond `_ood_array_sigma`."""
        if not (anomaly := self.encoding.anomaly) or (ood_sigma := self._ood_array_sigma) is None:
            return None
        variance = anomaly.compute_sigma(self.manifest) ** 2 - ood_sigma**2
        return np.asarray(np.sqrt(variance.clip(min=0)))

    def _compute_unmodeled_sigma(self, row: Sequence[float], mean: FloatArray) -> FloatArray | None:
        support_sigma = self._unknown_sigmas.compute_sigma(self.calibration.correction, row, mean)
        return _add_in_quadrature(support_sigma, self._excess_array_sigma)

    def require_ready(self) -> None:
        """Raise `ModelError` if no row can be predicted."""
        if error_message := self.encoding.error_message or self.context_error or self._unobserved_reason:
            raise ModelError(error_message)

    def complete_problem(self, problem: OptimizationProblem) -> OptimizationProblem:
        """Return `problem` with the array inputs, correction and extra sigma, so that a search predicts identically."""
        correction = self.calibration.correction
        extra_sigma = _add_in_quadrature(self.extra_sigma, self._excess_array_sigma)
        return replace(problem, arrays=self.encoding.arrays, correction=correction, extra_sigma=extra_sigma)

    def predict_map_estimate(self, row: Sequence[float]) -> tuple[list[float], float]:
        """Return the finite MAP outputs at `row` and its out-of-distribution score, or raise `ModelError`."""
        self.require_ready()
        means, ood_score = self._runner.run(
            lambda estimator: estimator.predict_map_estimate(row, self.encoding.encoded, self.calibration.correction)
        )
        self._last_map_row = row
        return self._outputs.clip_values(self._outputs.select_values(means)), ood_score

    def predict_details(self, row: Sequence[float] | None = None) -> tuple[list[float], list[float]]:
        """Return the sigmas and uncalibrated outputs at `row`. Omit `row` directly after its `predict_map_estimate`.

        An unknown sigma is NaN.
        """
        estimate = self._estimate_row(row or self._last_map_row, self.extra_sigma, has_map_estimate=row is None)
        sigmas = np.hypot(estimate.sigma, estimate.mean - estimate.map_estimate)
        selected_sigmas = self._outputs.select_values(sigmas)
        if (unmodeled_sigma := self._compute_unmodeled_sigma(row or self._last_map_row, estimate.mean)) is not None:
            selected_sigmas = np.hypot(selected_sigmas, unmodeled_sigma[self._output_indices]).tolist()
        return selected_sigmas, self._outputs.select_values(estimate.uncalibrated)

    def predict_posterior(self, inputs: Settings) -> Prediction:
        """Return the posterior mean and sigma by output name for `inputs` by name, or raise `ModelError`."""
        self.require_ready()
        row = [inputs[name] for name in self.input_names]
        estimate = self._estimate_row(row, self.extra_sigma)
        means = self._outputs.select_values(estimate.mean)
        sigmas = self._outputs.select_values(estimate.sigma)
        clipped_means = self._outputs.clip_values(means)
        columns = [clipped_means, sigmas, np.subtract(means, clipped_means).tolist()]
        if (unmodeled_sigma := self._compute_unmodeled_sigma(row, estimate.mean)) is not None:
            columns.append(unmodeled_sigma[self._output_indices].tolist())
        return Prediction(*(dict(zip(self.output_names, column, strict=True)) for column in columns))

    def predict_observation(self, row: Sequence[float]) -> tuple[ExpectedObservation | None, list[float]]:
        """Return the expected observation at `row`, and the uncalibrated outputs if the model has array inputs."""
        if self.is_model_free and not self.calibration.correction:
            return None, []
        if error_message := self.encoding.error_message:
            raise ModelError(error_message)
        if (anomaly := self.encoding.anomaly) and anomaly.is_fault:  # the fit would learn the fault as a magnet's error
            raise ModelError(anomaly.reason)
        estimate = self._estimate_row(row, self.extra_sigma if anomaly else self._array_noise_sigma)
        uncalibrated = estimate.uncalibrated.tolist() if self.manifest.array_inputs else []
        return ExpectedObservation(estimate.mean, np.hypot(estimate.sigma, estimate.noise)), uncalibrated

    def _estimate_row(
        self, row: Sequence[float], extra_sigma: FloatArray | None, has_map_estimate: bool = False
    ) -> RowEstimate:
        def compute_estimate(estimator: RowEstimator) -> RowEstimate:
            if not (has_map_estimate and estimator.has_row):  # a failover replaces the estimator
                estimator.predict_map_estimate(row, self.encoding.encoded, self.calibration.correction)
            return estimator.predict_posterior(self.encoding.encoded, self.calibration.correction)

        estimate = self._runner.run(compute_estimate)
        return estimate if extra_sigma is None else estimate._replace(sigma=np.hypot(estimate.sigma, extra_sigma))

    def make_array_job(self, row: Sequence[float]) -> Callable[[], Arrays]:
        """Return a callable, for any thread, that predicts the array outputs at `row` with the current state."""
        rows = np.array([row], np.float64)
        if correction := self.calibration.correction:
            rows = correction.apply_gain_and_offset(np, rows)[:, 0]
        return partial(predict_array_outputs, self.backend.model.bind_encoding(self.encoding.encoded), rows)

    def evaluate_trust(self, row: Sequence[float], ood_score: float | None = None) -> tuple[TrustState, str | None]:
        """Return the TRUST state at `row`, and the reason unless it is OK. `ood_score` is computed if omitted."""
        if ood_score is None:
            correction = self.calibration.correction
            ood_score = self._runner.run(lambda estimator: estimator.compute_ood_score(row, correction))
        return self.trust.evaluate_row(row, ood_score, self.calibration, self.encoding)

    def get_caution_reason(self, row: Sequence[float]) -> str | None:
        """Return the reason that steps from `row` should be reduced, or None."""
        without_sigma = self._unknown_sigmas.list_unknown_outputs(self.calibration.correction, row)
        return self.evaluate_trust(row)[1] or self.trust.get_unmodeled_reason(self.calibration, without_sigma)


def _add_in_quadrature(*sigmas: FloatArray | None) -> FloatArray | None:
    present = [sigma for sigma in sigmas if sigma is not None]
    return reduce(np.hypot, present) if present else None
