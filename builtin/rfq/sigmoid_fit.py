"""The RFQ paper's training loop: Adam on the mean squared error, batched over several networks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding

from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.inference.cuda_graph import capture_cuda_graph
from beamtwin.surrogate.networks.base import Layer

from .sigmoid_network import compute_layer_sizes, run_sigmoid_layers

BATCH_SIZE = 1024
LEARNING_RATE = 1e-3

TrainStep = Callable[[Tensor], None]  # takes row indices [networks, batch]


def fit_sigmoid_networks(
    inputs: Tensor,
    targets: Tensor,
    rows: Tensor,
    size: tuple[int, int],
    epochs: int,
    seed: int,
    progress: Callable[[float], None],
) -> tuple[list[Layer], FloatArray]:
    """Train one network of `size` (depth, width) on each set of row indices in `rows` [networks, rows].

    Return the stacked layers and the losses [epochs, networks].
    """
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so all devices get the same samples
    rows = rows.to(inputs.device)
    network_count, row_count = rows.shape
    layers = []
    for shape in compute_layer_sizes(inputs.shape[1], targets.shape[1], *size):
        bound = (6 / sum(shape)) ** 0.5  # Glorot uniform initialization, as in Flux.jl
        weight = torch.empty(network_count, *shape, dtype=inputs.dtype).uniform_(-bound, bound, generator=generator)
        bias = inputs.new_zeros(network_count, 1, shape[1])
        layers.append((weight.to(inputs.device).requires_grad_(), bias.requires_grad_()))
    parameters = [tensor for layer in layers for tensor in layer]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True, capturable=inputs.is_cuda)
    losses = inputs.new_zeros(epochs, network_count, dtype=torch.float64)
    running_loss = losses.new_zeros(network_count)

    def train_step(batch: Tensor) -> None:
        optimizer.zero_grad()
        batch_inputs = embedding(batch, inputs)  # faster than inputs[batch]
        batch_targets = embedding(batch, targets)
        loss = (run_sigmoid_layers(layers, batch_inputs) - batch_targets).square().mean((1, 2))
        loss.sum().backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        running_loss.add_(loss.detach(), alpha=batch.shape[1] / row_count)

    run_step = _capture_step(train_step, optimizer, torch.split(rows, BATCH_SIZE, 1)) if inputs.is_cuda else train_step
    for epoch in range(epochs):
        running_loss.zero_()
        for batch in torch.split(rows[:, torch.randperm(row_count, generator=generator)], BATCH_SIZE, 1):
            run_step(batch)
        losses[epoch] = running_loss
        progress(1 / epochs)
    return [(weight.detach(), bias.detach()) for weight, bias in layers], losses.cpu().numpy()


def _capture_step(train_step: TrainStep, optimizer: torch.optim.Adam, batches: Iterable[Tensor]) -> TrainStep:
    """Capture `train_step` as one CUDA graph per batch shape, because kernel launches dominate its run time."""
    parameters = [tensor.detach() for tensor in optimizer.param_groups[0]["params"]]
    initial_parameters = [tensor.clone() for tensor in parameters]
    examples = {batch.shape: batch for batch in batches}
    static_batches = {shape: batch.clone() for shape, batch in examples.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*capturable=True")  # Adam warns during the warm-up before a capture
        graphs = {
            shape: capture_cuda_graph(partial(train_step, static_batch))
            for shape, static_batch in static_batches.items()
        }
    # Undo the warm-up steps in place, because the graphs hold the addresses of these tensors.
    torch._foreach_copy_(parameters, initial_parameters)
    torch._foreach_zero_([tensor for state in optimizer.state.values() for tensor in state.values()])

    def replay_graph(batch: Tensor) -> None:
        static_batches[batch.shape].copy_(batch)
        graphs[batch.shape].replay()

    return replay_graph
