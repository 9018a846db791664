"""A fake "cuda" device that computes on the CPU and raises where CUDA does. docs/how-to/gpu.md lists its rules.

Its tensors are CPU tensors whose storage has a `location` tag. Its graphs replay the recorded operators in place.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CUDA_DEVICE = torch.device("cuda", 0)
HOST_SCALAR_OPERATORS = {
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "where",
    "fill",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
}
MATMUL_OPERATORS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
HOST_TO_DEVICE_OPERATORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
SYNCHRONIZING_OPERATORS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique"}
SYNCHRONIZING_OPERATORS |= {"masked_select", "repeat_interleave", "linalg_eigh", "linalg_cholesky", "linalg_inv"}
UNCHECKED_OPERATORS = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to"}

_thread_state = threading.local()


def _iterate_tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iterate_tensors(value)


def _get_location(tensor):
    return getattr(tensor.untyped_storage(), "location", "host")


def _set_location(result, location):
    for tensor in _iterate_tensors([result]):
        tensor.untyped_storage().location = location
    return result


def _is_capturing():
    return getattr(_thread_state, "capturing", False)


def _check_not_capturing(operation="a synchronisation"):
    if _is_capturing():
        raise RuntimeError(f"{operation} is not permitted while a graph is captured")


def _check_transfer(tensor, non_blocking):
    if not (non_blocking and _get_location(tensor) == "pinned"):
        _check_not_capturing("a blocking or unpinned transfer")


def _move_tensor(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    is_source_cuda = _get_location(tensor) == "cuda"
    if args and isinstance(args[0], Tensor):
        is_target_cuda = _get_location(args[0]) == "cuda"
    else:
        is_target_cuda = device.type == "cuda" if device else is_source_cuda
    if is_source_cuda != is_target_cuda:
        _check_transfer(tensor, non_blocking)
    result = tensor.to(dtype or tensor.dtype, copy=copy or is_source_cuda != is_target_cuda)
    return _set_location(result, "cuda") if is_target_cuda else result


def _check_indexing(tensor, index, value=None):
    components = index if isinstance(index, tuple) else (index,)
    advanced_indices = [
        component for component in components if not isinstance(component, int | slice | type(...) | None)
    ]
    for advanced_index in advanced_indices:
        is_cuda = isinstance(advanced_index, Tensor) and _get_location(advanced_index) == "cuda"
        if is_cuda and _get_location(tensor) != "cuda":
            raise RuntimeError("indices must be on the CPU, or on the device of the indexed tensor")
        if not is_cuda or advanced_index.dtype == torch.bool or not advanced_index.ndim:
            _check_not_capturing("indexing by a list, a mask or a host tensor")
    if isinstance(value, Tensor) and (_get_location(value) == "cuda") != (_get_location(tensor) == "cuda"):
        if advanced_indices and value.ndim:
            raise RuntimeError("Expected all tensors to be on the same device, in an indexed assignment")
        _check_not_capturing("a blocking transfer")


class _FakeCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        if name in UNCHECKED_OPERATORS:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return _move_tensor(*args, **kwargs) if name == "to" else _move_tensor(args[0], name)
        tensors = list(_iterate_tensors([*args, *kwargs.values()]))
        host_tensors = [tensor for tensor in tensors if _get_location(tensor) != "cuda"]
        is_cuda = len(host_tensors) < len(tensors)
        if kwargs.get("device") is not None:
            is_cuda = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        if not is_cuda and kwargs.pop("pin_memory", False):
            return _set_location(function(*args, **kwargs), "pinned")
        if not is_cuda:
            result = function(*args, **kwargs)
            if any(_get_location(tensor) == "host" for tensor in _iterate_tensors([result])):
                _check_not_capturing(f"{name} on the host, which no replay would repeat,")
            return result

        if name == "__get__":
            attributes = {"device": CUDA_DEVICE, "is_cuda": True, "is_cpu": False}
            return attributes.get(function.__self__.__name__, _set_location(function(*args), "cuda"))
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in HOST_TO_DEVICE_OPERATORS:
            _check_not_capturing("creating a tensor from host data")
            result = function(*args, **kwargs)
            return _set_location(result.detach().clone().requires_grad_(result.requires_grad), "cuda")
        if name in SYNCHRONIZING_OPERATORS:
            _check_not_capturing(name)
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name.strip("_") in MATMUL_OPERATORS and not tensors[0].is_floating_point():
            raise RuntimeError(f"{name} has no CUDA kernel for {tensors[0].dtype}")
        if name == "copy_":
            for tensor in host_tensors:
                _check_transfer(tensor, kwargs.get("non_blocking"))
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
        elif host_tensors and "device" not in kwargs:
            mutates_host = name.endswith("_") and not name.endswith("__") and tensors[0] is host_tensors[0]
            if (
                mutates_host
                or name.strip("_") not in HOST_SCALAR_OPERATORS
                or any(host_tensor.ndim for host_tensor in host_tensors)
            ):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return _set_location(function(*args, **kwargs), "cuda")


class _FakeCudaGraph(TorchDispatchMode):
    """A CUDA graph: capturing leaves all tensors unchanged, and a replay runs none of the caller's Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._overwritten = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        detached = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        for spec, value in zip(operator._schema.arguments, detached[0], strict=False):
            if spec.is_write:
                self._overwritten += [(tensor, tensor.clone()) for tensor in _iterate_tensors([value])]
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace != "aten"):
            self.calls.append((operator, *detached, [tensor.detach() for tensor in _iterate_tensors([result])]))
        return result

    @contextmanager
    def capture(self, **options):
        _thread_state.capturing = True
        try:
            with self:
                yield
        finally:
            _thread_state.capturing = False
        with torch._C.DisableTorchFunction():
            for tensor, original in reversed(self._overwritten):
                tensor.copy_(original)

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operator, args, kwargs, results in self.calls:
                for result, recomputed in zip(results, _iterate_tensors([operator(*args, **kwargs)]), strict=True):
                    result.copy_(recomputed)


@contextmanager
def use_fake_cuda():
    """Make torch report a CUDA device inside the `with` block, in this thread and in new threads."""
    import torch._dynamo  # import before patching: optimizers import it, and it caches torch.cuda's state

    run_thread = threading.Thread.run
    stream = Mock(
        ["wait_stream", "synchronize", "is_capturing"], synchronize=_check_not_capturing, is_capturing=_is_capturing
    )
    fakes = {"is_available": lambda: True, "synchronize": _check_not_capturing, "stream": nullcontext}
    fakes |= {"Stream": lambda: stream, "current_stream": lambda: stream}
    fakes |= {"CUDAGraph": _FakeCudaGraph, "graph": _FakeCudaGraph.capture}

    def run_in_fake_mode(thread):
        with _FakeCudaMode():
            run_thread(thread)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **fakes))
        # Adam queries torch.accelerator, which in a CUDA build of torch would initialise the driver.
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", return_value=CUDA_DEVICE))
        stack.enter_context(patch.object(torch.accelerator, "current_stream", return_value=stream))
        stack.enter_context(patch.object(threading.Thread, "run", run_in_fake_mode))
        stack.enter_context(_FakeCudaMode())
        yield
