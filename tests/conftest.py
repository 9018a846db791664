"""Fixtures and pytest hooks that all tests share."""

import os
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Set before torch is imported, because several test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import toy_machine
from epics_harness import BEAMTWIN_COMMAND, EpicsHarness, LoopbackNetwork, find_epics_tool
from fork_server import use_fork_server
from scheduling import BACKGROUND_NICE_INCREMENT, BACKGROUND_WORKER_IDS, RealTimeScheduling, get_rank

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Lower the priority of a background worker, which the threads and processes that it starts inherit."""
    if os.environ.get("PYTEST_XDIST_WORKER") in BACKGROUND_WORKER_IDS:
        os.nice(BACKGROUND_NICE_INCREMENT)


def pytest_collection_modifyitems(items):
    """Sort the test files into their running order."""
    items.sort(key=lambda item: get_rank(item.nodeid))


def pytest_xdist_make_scheduler(config, log):
    """Return the scheduler for `--dist loadfile`, or None for xdist's own."""
    return RealTimeScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_runtest_setup(item):
    """Skip a test marked `gpu` if there is no CUDA device."""
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def reference_directory():
    """Return the directory of the reference data, or skip the test."""
    if "BEAMTWIN_REFERENCE_DATA" not in os.environ:
        pytest.skip("BEAMTWIN_REFERENCE_DATA is not set to the directory of TRACK, PARMTEQM and LCLS data")
    return Path(os.environ["BEAMTWIN_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def epics_base():
    """Skip the test unless EPICS base is installed."""
    if not find_epics_tool("softIoc"):
        pytest.skip("no EPICS base: set EPICS_BASE, or put softIoc on the PATH")


@pytest.fixture(scope="module")
def chromium():
    """Yield a headless Chromium, or skip the test."""
    import browser

    if not browser.CHROMIUM_PATH:
        pytest.skip("no chromium on the PATH")
    with browser.launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="session")
def epics_base_pva(epics_base, loopback_network):
    """Skip the test unless EPICS base's PV Access tools work on this host."""
    result = subprocess.run(
        [find_epics_tool("pvget"), "-w", "0.01", "none"], capture_output=True, text=True, check=False
    )
    if "no network interfaces" in result.stdout:
        pytest.skip("EPICS base's PV Access needs an interface besides loopback, even to use loopback alone")


@pytest.fixture(scope="session", autouse=True)
def loopback_network():
    """Confine every test to loopback, whether or not it uses EPICS."""
    loopback = LoopbackNetwork()
    yield loopback
    loopback.close()


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Start the `beamtwin` commands of every test from a fork server."""
    with use_fork_server():
        yield


@pytest.fixture
def harness(loopback_network, tmp_path):
    """Yield an `EpicsHarness` in the test's temporary directory."""
    with EpicsHarness(loopback_network, tmp_path) as epics_harness:
        yield epics_harness


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """Return the directory of the toy machine's model, which is trained once for all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    model_directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "toy-model"
    with FileLock(f"{model_directory}.lock"):
        if not model_directory.exists():
            toy_machine.train_model(model_directory)
    return model_directory


@pytest.fixture
def toy_iocs(harness, epics_base):
    """Return the harness with the toy machine's two C IOCs running."""
    toy_machine.start_iocs(harness)
    return harness


@pytest.fixture
def start_toy_agent(toy_iocs, toy_model):
    """Return a function that starts an agent on the toy IOCs, with `changes` to its config, and returns the harness."""

    def start_agent(changes=()):
        toy_machine.start_agent(toy_iocs, toy_model, changes)
        return toy_iocs

    return start_agent


@pytest.fixture(scope="module")
def module_harness(request, loopback_network, epics_base, toy_model, tmp_path_factory):
    """Yield a harness with the toy IOCs and one agent for a whole test module, which may define `CONFIG_CHANGES`."""
    with EpicsHarness(loopback_network, tmp_path_factory.mktemp(request.path.stem)) as epics_harness:
        toy_machine.start_iocs(epics_harness)
        toy_machine.start_agent(epics_harness, toy_model, getattr(request.module, "CONFIG_CHANGES", ()))
        yield epics_harness
        assert "Traceback" not in epics_harness.read_log("agent")


@pytest.fixture
def run_cli(tmp_path):
    """Return a function that runs `beamtwin` in the test's directory, and asserts that it fails only with `fails`."""

    def run_command(*arguments, fails=False):
        command = [*BEAMTWIN_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600, check=False)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode != 0) == fails, result.stdout + result.stderr
        return result

    return run_command
