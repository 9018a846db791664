"""Select the torch device on which networks run."""

import logging

import torch

from beamtwin.config.errors import BeamtwinError

log = logging.getLogger(__name__)


def select_device(requested: str) -> torch.device:
    """Return the device for `requested`: "cpu", "cuda", or "auto" for CUDA if it is usable and the CPU otherwise."""
    if requested not in ("auto", "cpu", "cuda"):
        raise BeamtwinError(f"device: '{requested}' is not one of auto, cpu and cuda")
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise BeamtwinError("device: torch finds no CUDA device here; use auto or cpu")
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # the GPU is out of memory, in exclusive use, or too old for this torch
        return fall_back_to_cpu(requested, error)
    return torch.device("cuda")


def fall_back_to_cpu(requested: str, error: RuntimeError) -> torch.device:
    """Log the GPU `error` and return the CPU if `requested` is "auto". Otherwise raise `BeamtwinError`."""
    reason = str(error).partition("\n")[0]
    if requested != "auto":
        raise BeamtwinError(f"device: the GPU cannot be used ({reason}); use auto or cpu") from error
    log.warning("The GPU cannot be used (%s); using the CPU.", reason)
    return torch.device("cpu")
