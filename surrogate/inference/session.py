"""Low-latency inference on preallocated buffers."""

from __future__ import annotations

from collections.abc import Callable

import torch

from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.networks.base import EMPTY_ENCODING, ArrayEncoding

from .cpu_graph import CPUGraph
from .cuda_graph import capture_cuda_graph
from .evaluator import NetworkEvaluator


class InferenceSession:
    """Fill `inputs`, then call the session. The network, and on CUDA the transfers, replay as one recorded graph.

    With a `row_count` above 1, fill `rows` instead. `latents` [rows, latents] start at the values that `model` is bound
    to. Not thread-safe.
    """

    def __init__(self, model: NetworkEvaluator, row_count: int = 1) -> None:
        self._network = model.network
        self._device = model.device
        self._is_on_gpu = self._device.type == "cuda"
        input_count = len(model.manifest.inputs)
        feature_start = input_count + len(model.latent_priors)
        self._input_buffer = self._allocate_buffer(row_count, feature_start + self._network.feature_count)
        self._output_buffer = self._allocate_buffer(2, row_count, len(model.manifest.outputs))
        columns = self._input_buffer.numpy()
        self.rows = columns[:, :input_count]
        self.inputs = self.rows[0]
        self.latents = columns[:, input_count:feature_start]
        self.latents[:] = list(model.latent_values.values())
        self._rows_with_latents = columns[:, :feature_start]
        self._features = columns[:, feature_start:]
        self._outputs = self._output_buffer.numpy()
        self._replay: Callable[[], None] = torch.no_grad()(self._run_network)
        if self._network.is_recordable:
            self._replay = (capture_cuda_graph(self._run_network) if self._is_on_gpu else self._record_on_cpu()).replay

    def __call__(self, encoded: ArrayEncoding = EMPTY_ENCODING) -> list[list[float]]:
        """Return [means, sigmas] of the first row, in the model's output order, for the `encoded` array inputs."""
        outputs: list[list[float]] = self.replay(encoded)[:, 0].tolist()
        return outputs

    def replay(self, encoded: ArrayEncoding = EMPTY_ENCODING) -> FloatArray:
        """Return the means and sigmas [2, rows, outputs], in a buffer that the next call overwrites."""
        if self._features.size:
            self._features[:] = self._network.compute_features(self._rows_with_latents, encoded)
        self._replay()
        if self._is_on_gpu:
            torch.cuda.current_stream().synchronize()
        return self._outputs

    def _allocate_buffer(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float64, device="cpu", pin_memory=self._is_on_gpu)

    def _run_network(self) -> None:
        prediction = self._network.forward(self._input_buffer.to(self._device, non_blocking=self._is_on_gpu))
        for buffer, values in zip(self._output_buffer, prediction, strict=True):
            buffer.copy_(values, non_blocking=self._is_on_gpu)

    def _record_on_cpu(self) -> CPUGraph:
        graph = CPUGraph()
        with graph:
            self._run_network()
        return graph
