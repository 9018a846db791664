"""The region of input space in which a retrained network has measurements."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

# The weight falls from 1 to 0 between these squared distances from the measurements.
FADE_START = 1.0
FADE_END = 3.0
INFINITE_DISTANCE = 1e6  # a squared distance


class SupportRegion(nn.Module):
    """Map rows to weights [rows, outputs]: 1 where an output was measured, falling smoothly to exactly 0.

    The distance is to the nearest of `centers`, in units of its radius, and to the bounding box of all of them. Outputs
    that were measured at the same centers form a group.
    """

    stored_attribute_names: ClassVar[Mapping[str, str]] = {
        "centers": "centres",
        "box_center": "middle",
        "inverse_period": "per_period",
        "inverse_span": "per_span",
        "inverse_margin": "per_margin",
        "inverse_radius_squared": "per_reach",
        "scaled_centers": "sample",
        "squared_norms": "norms",
        "group_membership": "members",
    }

    centers: Tensor
    box_center: Tensor  # center of the bounding box
    period: Tensor  # 0 for an input that is not periodic
    inverse_period: Tensor
    inverse_span: Tensor
    inverse_margin: Tensor
    half_width: Tensor  # of the bounding box, in margins
    inverse_radius_squared: Tensor  # of each center; a factor of `scaled_centers` and `squared_norms`
    scaled_centers: Tensor  # -2 times the centers, in spans from `box_center`
    squared_norms: Tensor  # of the centers, for each group; INFINITE_DISTANCE where the group has no measurement
    group_membership: Tensor  # [groups, outputs], 1 where an output belongs to a group

    def __init__(self, inputs: int, outputs: int, center_count: int, groups: int) -> None:
        super().__init__()
        self.architecture = {"inputs": inputs, "outputs": outputs, "center_count": center_count, "groups": groups}
        per_input_buffers = ("box_center", "period", "inverse_period", "inverse_span", "inverse_margin", "half_width")
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(per_input_buffers, (inputs,))
        shapes |= {
            "centers": (center_count, inputs),
            "inverse_radius_squared": (center_count,),
            "scaled_centers": (inputs, center_count),
        }
        shapes |= {"squared_norms": (groups, center_count), "group_membership": (groups, outputs)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def wrap_differences(self, differences: Tensor) -> Tensor:
        """Wrap `differences` [rows, inputs] of periodic inputs to within half a period of zero."""
        return differences - (differences * self.inverse_period).round() * self.period

    def center_rows(self, rows: Tensor) -> Tensor:
        """Return `rows` relative to the center of the bounding box, with periodic inputs wrapped."""
        return self.wrap_differences(rows - self.box_center)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the weights [rows, outputs] of `rows` [rows, inputs]."""
        return self.compute_weights(self.center_rows(rows))

    def compute_weights(self, centered: Tensor) -> Tensor:
        """Return the smoothstep weights [rows, outputs] of `centered`, the result of `center_rows`."""
        points = centered * self.inverse_span
        point_norms = points.square().sum(1).unsqueeze(1)
        distances = torch.addcmul(points @ self.scaled_centers, point_norms, self.inverse_radius_squared)
        box_excess = ((centered * self.inverse_margin).abs() - self.half_width).relu()
        center_distance = (distances.unsqueeze(1) + self.squared_norms).amin(2)
        squared_distance = center_distance + box_excess.square().sum(1).unsqueeze(1)
        fraction = ((squared_distance - FADE_END) * (1 / (FADE_START - FADE_END))).clamp(0.0, 1.0)
        return (fraction.square() * (fraction * -2.0 + 3.0)) @ self.group_membership
