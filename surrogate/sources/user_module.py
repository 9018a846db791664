"""The model source for a user's torch module. Only a config can name one, never a model directory."""

from contextlib import suppress
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from beamtwin.config.entry_points import load_entry_point
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config

from .parts import ModelParts
from .untrained import UntrainedNetwork, load_untrained

ENTRY_POINT_GROUP = "beamtwin.models"


class UserModuleNetwork(UntrainedNetwork):
    """Wrap the entry point `name`, which maps [rows, inputs] to means [rows, outputs] or to (means, sigmas)."""

    kind = "module"
    is_recordable = False

    def __init__(self, name: str, outputs: int) -> None:
        super().__init__(outputs)
        entry_point = load_entry_point(ENTRY_POINT_GROUP, name)
        self.module = entry_point if isinstance(entry_point, nn.Module) else entry_point()
        if not isinstance(self.module, nn.Module):
            raise BeamtwinError(f"'{name}' gives a {type(self.module).__name__}, not a torch.nn.Module")
        if self.module is entry_point:  # each model needs its own copy to move to its device
            with suppress(RuntimeError, TypeError):  # not every module can be copied
                self.module = deepcopy(entry_point)
        self.module.cpu()
        weights = chain(self.module.parameters(), self.module.buffers())
        self._dtype = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float64)

    def compute_outputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        try:
            result = self.module(rows.to(self._dtype, copy=True))  # a copy, since the module may modify it in place
        except Exception as error:
            raise BeamtwinError(f"the module failed ({type(error).__name__}: {error})") from error
        shape = len(rows), len(self.min_sigma)
        tensors = result if isinstance(result, tuple | list) else (result, rows.new_zeros(shape))
        valid_shapes = (shape, shape[:1]) if shape[1] == 1 else (shape,)
        if len(tensors) != 2 or not all(torch.is_tensor(tensor) and tensor.shape in valid_shapes for tensor in tensors):
            description = f"the shape {list(result.shape)}" if torch.is_tensor(result) else f"a {type(result).__name__}"
            raise BeamtwinError(
                f"the module returned {description}, not a tensor of {list(shape)} (rows, outputs) or a pair of those"
            )
        mean, sigma = (tensor.reshape(shape).to(rows) for tensor in tensors)
        return mean, sigma


def load_user_module(config: Config) -> ModelParts:
    """Load the entry point that the `module` of `config` names."""
    assert config.module
    architecture = {"name": config.module, "outputs": len(config.predicted_outputs)}
    return load_untrained(config, "module", config.module, UserModuleNetwork, architecture)
