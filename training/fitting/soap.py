"""The SOAP optimizer (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's preconditioner.

On smooth simulation data it reaches half of Adam's error in the same time. Each weight is a stack [members, in, out],
whose members are preconditioned independently. The eigenbases are computed on the CPU, because a GPU factorizes the
small matrices of a stack sequentially and is no faster.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

BETA1 = 0.95
BETA2 = 0.99  # decay rate of the second moments
STEPS_PER_BASIS = 20
EPSILON = 1e-8


class _WeightState:
    """The optimizer state for one stack of weight matrices."""

    def __init__(self, weight: Tensor) -> None:
        members, rows, columns = weight.shape
        self.weight = weight
        self.momentum = torch.zeros_like(weight)
        self.variance = torch.zeros_like(weight)  # in the eigenbasis
        self.left_moment = weight.new_zeros(members, rows, rows)
        self.right_moment = weight.new_zeros(members, columns, columns)

    def apply_gradient(self, gradient: Tensor, step_count: int, learning_rate: float, decay_factor: float) -> None:
        if step_count % 2:  # the moments change slowly, so update them on alternate steps
            self.left_moment.baddbmm_(gradient, gradient.mT, beta=BETA2)
            self.right_moment.baddbmm_(gradient.mT, gradient, beta=BETA2)
        if step_count == 1:
            self.left_basis, self.right_basis = map(_compute_eigenvectors, (self.left_moment, self.right_moment))
        elif step_count % STEPS_PER_BASIS == 0:
            self.left_basis = _run_power_iteration(self.left_moment, self.left_basis)
            self.right_basis = _run_power_iteration(self.right_moment, self.right_basis)
        self.momentum.lerp_(gradient, 1 - BETA1)
        self.variance.lerp_(self._rotate_to_eigenbasis(gradient).square_(), 1 - BETA2)
        direction = self._rotate_to_eigenbasis(self.momentum).div_(self.variance.sqrt().add_(EPSILON))
        self.weight.baddbmm_(
            self.left_basis.bmm(direction), self.right_basis.mT, beta=decay_factor, alpha=-learning_rate
        )

    def _rotate_to_eigenbasis(self, matrices: Tensor) -> Tensor:
        return self.left_basis.mT.bmm(matrices).bmm(self.right_basis)


def _compute_eigenvectors(moment: Tensor) -> Tensor:
    """Return the eigenvectors of `moment` by descending eigenvalue, the order that power iteration preserves."""
    vectors: Tensor = torch.linalg.eigh(moment.cpu().double()).eigenvectors
    return vectors.flip(-1).contiguous().to(moment)


def _run_power_iteration(moment: Tensor, basis: Tensor) -> Tensor:
    refined_basis: Tensor = torch.linalg.qr(moment.bmm(basis).cpu()).Q
    return refined_basis.contiguous().to(moment)


class SoapOptimizer:
    """SOAP with decoupled `weight_decay` for `weights`, and plain Adam for `biases`."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self._weight_states = [_WeightState(weight) for weight in weights]
        self._biases = list(biases)
        self._parameters = [*weights, *biases]
        self._bias_sizes = [bias.shape[-1] for bias in biases]
        self._momentum = torch.zeros_like(torch.cat(self._biases, dim=-1))
        self._variance = torch.zeros_like(self._momentum)
        self._step_count = 0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate `loss` and update all parameters with `learning_rate`."""
        gradients = torch.autograd.grad(loss, self._parameters)
        self._step_count += 1
        decay_factor = 1 - learning_rate * self._weight_decay
        learning_rate *= (1 - BETA2**self._step_count) ** 0.5 / (1 - BETA1**self._step_count)
        with torch.no_grad():
            for state, gradient in zip(self._weight_states, gradients, strict=False):
                state.apply_gradient(gradient, self._step_count, learning_rate, decay_factor)
            gradient = torch.cat(gradients[len(self._weight_states) :], dim=-1)
            self._momentum.lerp_(gradient, 1 - BETA1)
            self._variance.lerp_(gradient.square(), 1 - BETA2)
            direction = self._momentum / (self._variance.sqrt() + EPSILON)
            for bias, update in zip(self._biases, direction.split_with_sizes(self._bias_sizes, dim=-1), strict=True):
                bias.sub_(update, alpha=learning_rate)
