"""Share the current predictor among the agent's components, and keep its slow queries off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from beamtwin.agent.errors import ModelError

from .predictor import Predictor

_BACKGROUND_EXECUTOR = ThreadPoolExecutor(1, "estimates")


class PredictionService:
    """The holder of the current `predictor`. A model reload replaces it, so components must not store it."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def replace_predictor(self, predictor: Predictor) -> None:
        """Serve the uncalibrated `predictor`. An unknown context or an invalid array input applies to it too."""
        predictor.set_context_error(self.predictor.context_error)
        if self.predictor.encoding.is_pending:
            predictor.invalidate_encoding()
        previous_predictor = self.predictor
        self.predictor = predictor
        if previous_predictor is not predictor and previous_predictor.manifest.array_inputs:
            previous_predictor.invalidate_encoding()  # another context may select it again

    async def run_query[Result](self, query: Callable[[Predictor], Result]) -> Result:
        """Return `query(predictor)`: on a snapshot in a thread if the predictor is slow, and otherwise inline."""
        if not self.predictor.is_slow:
            return query(self.predictor)
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(_BACKGROUND_EXECUTOR, query, self.predictor.copy_for_background())
        except ModelError as error:
            if not self.predictor.backend.try_cpu_fallback(error):
                raise
            return await self.run_query(query)
