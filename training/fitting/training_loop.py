"""The ensemble training loop: all members of all folds in one batch, with early stopping."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from beamtwin.surrogate.networks.base import Layer
from beamtwin.surrogate.networks.ensemble import EnsembleMembers, run_residual_layers

from .folds import Fold
from .recipes import EnsembleHyperparameters
from .soap import SoapOptimizer

WARMUP_FRACTION = 0.03  # of the steps
ERROR_LOSS_WEIGHT = 0.01  # small, so that fitting the error scale does not reduce prediction accuracy
MIN_ERROR = 1e-4  # in standardized units; keeps the logarithm finite for an exact fit
MAX_VALIDATION_ROWS = 4096
LOSS_CURVE_ROWS = 256  # training rows evaluated for the loss curve
FOCUS_OVERSAMPLING = 6  # relative sampling frequency of rows within the config's `focus`
OVERFIT_THRESHOLD = 0.03  # increase in the log of an output's held-out error
OUTPUT_STALL_STEPS = 100  # added to 1.5 times an output's best step before that output can be frozen
STALL_STEPS = 400  # added to twice the best step before training stops


@dataclass(frozen=True)
class StandardizedData:
    """Standardized `inputs` [rows, inputs] and `targets` [rows, outputs]. A missing target is NaN."""

    inputs: Tensor
    targets: Tensor
    min_target: Tensor
    max_target: Tensor
    importance: Tensor  # loss weights [outputs] with mean 1
    in_focus: Tensor  # mask [rows], on the CPU


@dataclass
class LossCurve:
    """The standardized mean absolute error at each validation step, as a geometric mean over the outputs."""

    steps: list[int] = field(default_factory=list)
    training: list[float] = field(default_factory=list)
    held_out: list[float] = field(default_factory=list)
    best_step: int = 0


class _EarlyStopping:
    """Early stopping per output, which also keeps the best checkpoint overall.

    A noisy output overfits long before a clean one converges. It is then frozen: its targets are replaced by the
    predictions of its best checkpoint, so that it stays fixed while the others continue to train.
    """

    def __init__(self, data: StandardizedData, folds: Sequence[Fold]) -> None:
        self._data = data
        self._folds = folds
        self.targets = data.targets.expand(len(folds), -1, -1).clone()
        self.best = _BestCheckpoint()
        self.curve = LossCurve()
        self._active_outputs = {output: _BestCheckpoint() for output in range(data.targets.shape[1])}

    def should_continue(self, fold_layers: list[list[Layer]], step: int) -> bool:
        """Validate `fold_layers` at `step`, freeze overfitted outputs, and return whether to continue training."""
        errors, mean_error = self._compute_log_errors(
            fold_layers, [fold.held_out[:MAX_VALIDATION_ROWS] for fold in self._folds]
        )
        self.best.update_if_better(mean_error, step, fold_layers)
        training_rows = self._folds[0].training
        self.curve.training.append(
            math.exp(
                self._compute_log_errors(
                    fold_layers[:1], [training_rows[:: len(training_rows) // LOSS_CURVE_ROWS + 1]]
                )[1]
            )
        )
        self.curve.held_out.append(math.exp(mean_error))
        self.curve.steps.append(step)
        self.curve.best_step = self.best.step
        for output, best in list(self._active_outputs.items()):
            error = float(errors[output])
            best.update_if_better(error, step, fold_layers)
            if error > best.error + OVERFIT_THRESHOLD and step > 1.5 * best.step + OUTPUT_STALL_STEPS:
                del self._active_outputs[output]
                rows = torch.arange(len(self._data.inputs))
                for targets, layers in zip(self.targets, best.layers, strict=True):
                    targets[:, output] = _predict_mean(layers, self._data, rows)[:, output]
        return bool(self._active_outputs) and step <= 2 * self.best.step + STALL_STEPS

    def _compute_log_errors(self, fold_layers: list[list[Layer]], rows_by_fold: list[Tensor]) -> tuple[Tensor, float]:
        """Return each output's log mean absolute error, and their weighted mean. Logs stop one output dominating."""
        residuals = [
            _predict_mean(layers, self._data, rows) - self._data.targets[rows]
            for layers, rows in zip(fold_layers, rows_by_fold, strict=True)
            if len(rows)
        ]
        errors = (torch.cat(residuals).abs().nanmean(0) + 10 * MIN_ERROR).log()
        return errors, float((errors * self._data.importance).nanmean())


@dataclass
class _BestCheckpoint:
    error: float = math.inf
    step: int = 0
    layers: list[list[Layer]] = field(default_factory=list)

    def update_if_better(self, error: float, step: int, layers: list[list[Layer]]) -> None:
        if error < self.error or not self.layers:
            self.error = error
            self.step = step
            self.layers = layers


def train_members(
    data: StandardizedData,
    folds: Sequence[Fold],
    recipe: EnsembleHyperparameters,
    seed: int,
    progress: Callable[[float], None],
) -> tuple[list[list[Layer]], LossCurve]:
    """Train `recipe.members` members per fold. Return each fold's layers at the best step, and the loss curve.

    The best step has the minimum held-out error. `progress` receives each increment of the completed fraction.
    """
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so all devices get the same samples
    input_count = data.inputs.shape[1]
    output_count = data.targets.shape[1]
    device = data.inputs.device
    members = EnsembleMembers(input_count, output_count, recipe.members * len(folds), recipe.width, recipe.blocks)
    members = _initialize_weights(members, generator).to(device)
    fold_of_member = torch.arange(members.member_count, device=device)[:, None] // recipe.members
    optimizer = SoapOptimizer(list(members.weights), list(members.biases), recipe.weight_decay)
    stopping = _EarlyStopping(data, folds)
    current = [tensor.detach() for layer in members.layers for tensor in layer]
    # Validate and keep an exponential moving average of the weights, which removes single-step noise.
    averaged = [tensor.clone() for tensor in current]
    pools = [_oversample_focus(fold.training, data.in_focus) for fold in folds]
    last_validation_step = 0
    for step in range(1, recipe.max_steps + 1):
        batch = torch.cat([_sample_batch(pool, recipe, generator) for pool in pools]).to(device, non_blocking=True)
        fraction_done = step / recipe.max_steps
        raw_outputs = members.forward(data.inputs[batch])
        loss = _compute_loss(raw_outputs, stopping.targets[fold_of_member, batch], data.targets[batch], data)
        optimizer.step(
            loss,
            recipe.learning_rate * min(fraction_done / WARMUP_FRACTION, (1 - fraction_done) / (1 - WARMUP_FRACTION)),
        )
        torch._foreach_lerp_(averaged, current, max(10 / (step + 9), 0.005))
        if step >= min(
            last_validation_step + 10 + last_validation_step // 10, last_validation_step + 250, recipe.max_steps
        ):
            progress((step - last_validation_step) / recipe.max_steps)
            last_validation_step = step
            if not stopping.should_continue(_split_by_fold(averaged, len(folds)), step):
                break
    return stopping.best.layers, stopping.curve


def _initialize_weights(members: EnsembleMembers, generator: torch.Generator) -> EnsembleMembers:
    """Initialize `members` with small residual branches and a small head, so that each starts nearly linear."""
    head_index = len(members.layers) - 1
    with torch.no_grad():
        for index, (weight, bias) in enumerate(members.layers):
            if index == head_index:
                scale = 0.1
            elif index > 0 and index % 2 == 0:  # the second layer of a residual branch
                scale = 0.3
            else:
                scale = 1.0
            weight.normal_(0, scale / weight.shape[1] ** 0.5, generator=generator)
            bias.normal_(0, scale / 10, generator=generator)
    return members


def _oversample_focus(rows: Tensor, in_focus: Tensor) -> Tensor:
    return rows if in_focus.all() else rows.repeat_interleave(torch.where(in_focus[rows], FOCUS_OVERSAMPLING, 1))


def _sample_batch(rows: Tensor, recipe: EnsembleHyperparameters, generator: torch.Generator) -> Tensor:
    return rows[torch.randint(len(rows), (recipe.members, recipe.batch_size), generator=generator)]


def _split_by_fold(tensors: Sequence[Tensor], fold_count: int) -> list[list[Layer]]:
    """Return copies of `tensors` (weight, bias, weight, …), split into the layers of each fold."""
    fold_tensors = zip(*(tensor.clone().chunk(fold_count) for tensor in tensors), strict=True)
    return [list(zip(chunks[::2], chunks[1::2], strict=True)) for chunks in fold_tensors]


def _compute_residuals(predictions: Tensor, actual: Tensor, data: StandardizedData) -> Tensor:
    """Return `predictions - actual`, or 0 where `actual` is missing or censored.

    A value on a bound (no loss, full transmission) is censored: any prediction beyond that bound matches it.
    """
    residuals = predictions - actual.nan_to_num()
    is_censored = ((actual <= data.min_target) & (residuals < 0)) | ((actual >= data.max_target) & (residuals > 0))
    return residuals * ~(is_censored | actual.isnan())


def _compute_loss(raw_outputs: Tensor, targets: Tensor, actual: Tensor, data: StandardizedData) -> Tensor:
    predictions, log_errors = raw_outputs.chunk(2, dim=2)
    errors = log_errors.detach().clamp(max=5).exp()
    # Pseudo-Huber loss: quadratic within the noise and linear beyond it, so it is robust to failed runs.
    prediction_loss = torch.hypot(_compute_residuals(predictions, targets, data), errors + MIN_ERROR)
    # Laplace negative log-likelihood, with the gradient clipped so that one outlier cannot dominate a batch.
    normalized_error = (_compute_residuals(predictions.detach(), actual, data).abs() + MIN_ERROR) / (errors + 1e-12)
    error_loss = log_errors * ((1 - normalized_error.clamp(max=10)) * ~actual.isnan())
    loss = (prediction_loss + ERROR_LOSS_WEIGHT * error_loss) * data.importance
    return loss.sum() / (actual.shape[1] * actual.shape[2])


@torch.no_grad()
def _predict_mean(layers: Sequence[Layer], data: StandardizedData, rows: Tensor) -> Tensor:
    """Return the members' mean standardized prediction [rows, outputs] at the indices `rows`."""
    predictions = [
        run_residual_layers(layers, data.inputs[batch].expand(len(layers[0][0]), -1, -1)).chunk(2, dim=2)[0]
        for batch in torch.split(rows, MAX_VALIDATION_ROWS)
    ]
    return torch.cat(predictions, dim=1).clamp(data.min_target, data.max_target).mean(0)
