"""The error that the agent's model operations raise."""

from __future__ import annotations


class ModelError(Exception):
    """A prediction, search or fit failed."""

    @classmethod
    def from_exception(cls, error: Exception) -> ModelError:
        """Return the error that reports `error`, which the model raised."""
        return cls(f"the model failed ({type(error).__name__}: {error})")
