"""The model source for a config without a model, whose predictions come from calibration alone."""

from datetime import UTC, datetime

import torch

from beamtwin.config.schema import Config
from beamtwin.storage.manifest import UNTRAINED, Manifest, ModelInput, ModelOutput
from beamtwin.surrogate.networks.base import Network

from .parts import ModelParts


class PlaceholderNetwork(Network):
    """A network whose means and sigmas are all zero."""

    kind = "blank/1"
    is_placeholder = True
    is_storable = False

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.zeros = torch.nn.Parameter(torch.zeros(inputs, outputs, dtype=torch.float64))

    def has_sigma(self, output_index: int) -> bool:
        return False

    def forward(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        zeros = rows @ self.zeros
        return zeros, zeros


def create_placeholder(config: Config) -> ModelParts:
    """Return a placeholder on the CPU, with the inputs and predicted outputs of `config`."""
    manifest = Manifest(
        name="none",
        created=datetime.now(UTC),
        kind=PlaceholderNetwork.kind,
        architecture={"inputs": len(config.inputs), "outputs": len(config.predicted_outputs)},
        inputs={name: ModelInput(range=spec.range, covered=spec.range) for name, spec in config.inputs.items()},
        outputs={name: ModelOutput(range=(0, 0), spread=0) for name in config.predicted_outputs},
        training=UNTRAINED,
    )
    return ModelParts(manifest, PlaceholderNetwork(**manifest.architecture), {})
