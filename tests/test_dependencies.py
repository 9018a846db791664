"""The dependencies in pyproject.toml match the package's imports."""

import re
import sys
import tomllib
from pathlib import Path

PROJECT_ROOT = Path(__file__).parent.parent
IMPORT_NAMES = {"pyyaml": "yaml", "protobuf": "google"}
DATA_ONLY_DEPENDENCIES = {"plotly"}


def test_declared_dependencies_match_imports():
    pyproject = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"]
    requirements = [
        *pyproject["project"]["dependencies"],
        *extras["pva"],
        *extras["cluster"],
        *extras["export"],
    ]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements} - DATA_ONLY_DEPENDENCIES
    imported = {
        match[1] or match[2]
        for package in pyproject["tool"]["setuptools"]["packages"]
        for path in PROJECT_ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
        for match in re.finditer(r"(?m)^ *(?:import (\w+)|from (\w+)\S* import )", path.read_text())
    }
    assert imported - sys.stdlib_module_names - {"beamtwin"} == {
        IMPORT_NAMES.get(name, name).replace("-", "_") for name in names
    }
