"""Baseline for latency.py: lume-pva serving one 6 x 100 network that monitors IN:0 to IN:5.

python lume_pva_server.py {numpy|lume-torch} {ca|pva} [UPDATE_RATE]
"""

import sys
from functools import partialmethod
from itertools import pairwise

import numpy as np

LAYER_SIZES = (6, *[100] * 6, 6)
INPUTS = [f"x{index}" for index in range(6)]
OUTPUTS = [f"y{index}" for index in range(6)]
# Positive weights make every output increase with every input.
WEIGHTS = [
    np.random.default_rng(seed).uniform(0, 2 / rows, (rows, columns))
    for seed, (rows, columns) in enumerate(pairwise(LAYER_SIZES))
]


def evaluate_network(rows):
    """Return the outputs [rows, 6] of the ReLU network for `rows` [rows, 6]."""
    for weight in WEIGHTS[:-1]:
        rows = np.maximum(rows @ weight, 0)
    return rows @ WEIGHTS[-1]


def create_numpy_model():
    """Return the network as a LUME model that is evaluated with NumPy."""
    from lume.model import LUMEModel
    from lume.variables import ScalarVariable

    variables = {
        name: ScalarVariable(name=name, default_value=0.5, read_only=name in OUTPUTS) for name in INPUTS + OUTPUTS
    }

    class Model(LUMEModel):
        supported_variables = variables

        def __init__(self):
            self.reset()

        def reset(self):
            self.values = dict.fromkeys(variables, 0.5)

        def _get(self, names):
            return {name: self.values[name] for name in names}

        def _set(self, values):
            self.values |= values
            outputs = evaluate_network(np.array([self.values[name] for name in INPUTS]))
            self.values.update(zip(OUTPUTS, outputs.tolist(), strict=True))

    return Model()


def create_lume_torch_model():
    """Return the network as a lume-torch model."""
    import torch
    from lume_torch.base import LUMETorchModel
    from lume_torch.models import TorchModel
    from lume_torch.variables import TorchScalarVariable

    torch.set_num_threads(1)
    layers = []
    for weight in WEIGHTS:
        layers += [torch.nn.Linear(*weight.shape, bias=False), torch.nn.ReLU()]
        layers[-2].weight.data = torch.tensor(weight.T.copy())
    return LUMETorchModel(
        TorchModel(
            model=torch.nn.Sequential(*layers[:-1]),
            input_variables=[TorchScalarVariable(name=name, default_value=0.5) for name in INPUTS],
            output_variables=[TorchScalarVariable(name=name) for name in OUTPUTS],
        )
    )


def main(model_kind, protocol, update_rate=None):
    """Serve the model of `model_kind` over `protocol`."""
    import epicscorelibs.path.pyepics  # noqa: F401 (gives pyepics a libca)
    import pvua
    from lume_pva.runner import Runner
    from pvua.context import Provider

    model = create_numpy_model() if model_kind == "numpy" else create_lume_torch_model()
    config = Runner.generate_config(model, prefix="LUME:", remote_inputs=True)
    config["protocol"] = [protocol]  # Serving only the measured protocol is its fastest setting.
    if update_rate is not None:
        config["update_rate"] = float(update_rate)
    for index, name in enumerate(INPUTS):
        config["variables"][name]["pv"] = f"IN:{index}"
    # By default it monitors its inputs over PV Access, which is slower here.
    pvua.Context.monitor = partialmethod(pvua.Context.monitor, provider_override=Provider.CA)
    runner = Runner(model, config=config)
    print("Serving", flush=True)
    runner.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
