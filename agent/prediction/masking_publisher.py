"""Mark as INVALID the PVs that have no value when the agent runs without a model."""

from __future__ import annotations

import math
from collections.abc import Iterable

from beamtwin.config import pvs
from beamtwin.config.pvs import Alarm, Publisher, PVValue

from .service import PredictionService


class MaskingPublisher:
    """A `Publisher` wrapper that, without a model, masks the PVs that need one and those of unobserved outputs."""

    def __init__(self, publisher: Publisher, service: PredictionService) -> None:
        self._publisher = publisher
        self._service = service
        predictor = service.predictor
        parameter_pvs = pvs.append_sigma_pvs(
            pv(name) for name in predictor.input_names for pv in (pvs.get_gain_pv, pvs.get_offset_pv)
        )
        self._model_only_pvs = {*parameter_pvs, *map(pvs.get_raw_prediction_pv, predictor.output_names)}
        pv_name_getters = pvs.get_prediction_pv, pvs.get_whatif_prediction_pv, pvs.get_proposal_prediction_pv
        self._output_by_pv = {
            pv: name
            for name in predictor.output_names
            for pv in (
                *pvs.append_sigma_pvs(get_pv_name(name) for get_pv_name in pv_name_getters),
                pvs.get_residual_pv(name),
            )
        }

    def publish(
        self, values: Iterable[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
    ) -> None:
        """Forward `values`, replacing those of masked PVs by NaN with the UNDEFINED alarm."""
        if not self._service.predictor.is_model_free:
            self._publisher.publish(values, alarm, timestamp)
            return
        pairs = list(values)
        unobserved_outputs = self._service.predictor.calibration.unobserved_outputs
        masked_values = {
            pv: math.nan
            for pv, _ in pairs
            if pv in self._model_only_pvs or self._output_by_pv.get(pv) in unobserved_outputs
        }
        self._publisher.publish(masked_values.items(), Alarm.UNDEFINED, timestamp)
        self._publisher.publish([pair for pair in pairs if pair[0] not in masked_values], alarm, timestamp)
