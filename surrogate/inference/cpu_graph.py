"""The CPU counterpart of a CUDA graph: record a torch computation once, then replay it in place.

For one row, dispatch and allocation take nearly all of torch's time. A replay is a flat list of numpy calls on the
recorded tensors' memory. As with a CUDA graph, shapes and branches are fixed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

Array = NDArray[Any]
Calls = list[Callable[[], object]]


def _translate_ufunc(function: np.ufunc) -> Callable[..., Calls]:
    return lambda out, *operands: [partial(function, *operands, out)]


def _translate_baddbmm(out: Array, bias: Array, left: Array, right: Array) -> Calls:
    return [partial(np.matmul, left, right, out), partial(np.add, out, bias, out)]


def _translate_addcmul(out: Array, addend: Array, left: Array, right: Array) -> Calls:
    return [partial(np.multiply, left, right, out), partial(np.add, out, addend, out)]


def _translate_silu(out: Array, x: Array) -> Calls:
    """Compute x / (1 + exp(-x))."""
    one = np.ones_like(out)
    return [
        partial(np.negative, x, out),
        partial(np.exp, out, out),
        partial(np.add, out, one, out),
        partial(np.divide, x, out, out),
    ]


def _translate_clamp(out: Array, x: Array, low: Array, high: Array) -> Calls:
    return [partial(np.maximum, x, low, out=out), partial(np.minimum, out, high, out=out)]


def _translate_mean(out: Array, x: Array, axis: int) -> Calls:
    return [
        partial(np.add.reduce, x, axis, None, out),
        partial(np.divide, out, np.full_like(out, x.shape[axis]), out),
    ]


def _translate_reduction(function: np.ufunc) -> Callable[..., Calls]:
    return lambda out, x, axis: [partial(function.reduce, x, axis, None, out)]


def _translate_relu(out: Array, x: Array) -> Calls:
    return [partial(np.maximum, x, np.zeros_like(out), out=out)]


def _translate_copy(out: Array, *operands: Array) -> Calls:
    return [partial(np.copyto, out, operands[-1])]


UFUNCS = {name: getattr(np, name) for name in ("add", "exp", "sinh", "cosh", "sqrt", "square", "hypot")}
UFUNCS |= {"asinh": np.arcsinh, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
UFUNCS |= {"abs": np.abs, "round": np.rint, "matmul": np.matmul}
TRANSLATIONS: dict[str, Callable[..., Calls]] = {name: _translate_ufunc(function) for name, function in UFUNCS.items()}
TRANSLATIONS |= {
    "addcmul": _translate_addcmul,
    "amin": _translate_reduction(np.minimum),
    "baddbmm": _translate_baddbmm,
    "clamp": _translate_clamp,
    "copy_": _translate_copy,
    "float": _translate_copy,
    "mean": _translate_mean,
    "relu": _translate_relu,
    "silu": _translate_silu,
    "sum": _translate_reduction(np.add),
}


class CPUGraph(TorchFunctionMode):
    """Record the torch operations that run inside `with graph:`."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: Calls = []

    def replay(self) -> None:
        """Repeat the recorded operations on the same tensors."""
        with np.errstate(all="ignore"):  # as in torch, an overflow gives inf without a warning
            for call in self._calls:
                call()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        results = [item for item in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(item)]
        is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        if function.__name__ == "__setitem__":
            self._calls.append(partial(function, *args))
        input_pointers = {item.untyped_storage().data_ptr() for item in args if torch.is_tensor(item)}
        if is_in_place or any(item.untyped_storage().data_ptr() not in input_pointers for item in results):
            calls = _translate_operation(function, args, kwargs, result)
            self._calls += calls or [partial(_rerun_in_torch, function, args, kwargs, results)]
        return result


def _translate_operation(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Calls | None:
    """Return the numpy calls for a torch operation, or None if it or its arguments are unsupported."""
    if (
        function.__name__ not in TRANSLATIONS
        or any(value is not False for value in kwargs.values())
        or any(item is None for item in args)
    ):
        return None
    operands = [item.detach().numpy() if torch.is_tensor(item) else item for item in args]
    try:
        return TRANSLATIONS[function.__name__](result.numpy(), *operands)
    except TypeError:
        return None


def _rerun_in_torch(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[torch.Tensor]
) -> None:
    new_result = function(*args, **kwargs)
    for result, item in zip(results, new_result if isinstance(new_result, tuple) else [new_result], strict=True):
        result.copy_(item)
