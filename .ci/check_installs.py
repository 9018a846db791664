"""Install beamtwin as a user would, and run the demo from each installation.

By default, run the README's commands, reusing the dependencies of the Python that runs this script.
With --all, create new environments for a fresh clone, a wheel and a git URL.
Every installation except the checkout's own `make demo` is of the last commit.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MAKE_DEMO = "make demo"
PIP_INSTALL = "pip install --only-binary :all: '.[pva]'"
NOT_SHIPPED = ("tests/", "benchmarks/", "docs/", "examples/", "deploy/", ".")
TIMEOUT = 600  # s; the first start compiles the tracker


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options)


def capture_output(*command, **options):
    return run_command(*command, stdout=subprocess.PIPE, **options).stdout


def require(condition, message):
    if not condition:
        sys.exit(message)


def clone_checkout(directory):
    shutil.rmtree(directory, ignore_errors=True)
    run_command("git", "clone", "--quiet", CHECKOUT, directory)
    return directory


def create_venv(venv):
    """Create an empty virtual environment, and return its site-packages directory."""
    run_command(sys.executable, "-m", "venv", "--clear", venv)
    (site_packages,) = venv.glob("lib/*/site-packages")
    return site_packages


def check_installed_files(venv, source):
    """Compare installed and tracked files: a wheel silently omits what pyproject.toml does not list."""
    tracked = {
        name
        for name in capture_output("git", "ls-files", cwd=source).splitlines()
        if not name.startswith(NOT_SHIPPED) and ("/" in name or name.endswith((".py", ".typed")))
    }
    (package,) = venv.glob("lib/*/site-packages/beamtwin")
    files = (file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    installed = {str(file.relative_to(package)) for file in files}
    require(installed == tracked, f"not installed: {tracked - installed}; not tracked: {installed - tracked}")


def install_from_readme(directory):
    for command in (MAKE_DEMO, PIP_INSTALL):
        require(command in (CHECKOUT / "README.md").read_text(), f"README.md does not contain: {command}")
    venv = directory / "pip"
    # A path entry exposes this Python's packages without their .pth hooks, one of which imports the checkout.
    (create_venv(venv) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    source = clone_checkout(directory / "source")
    pip, *arguments = shlex.split(PIP_INSTALL)
    run_command(venv / "bin" / pip, *arguments, "--quiet", cwd=source)
    check_installed_files(venv, source)


def install_from_all_sources(directory, uv):
    source = clone_checkout(directory / "clone")
    # `build` makes the wheel from the sdist, so this also checks the sdist's contents.
    shutil.rmtree(directory / "dist", ignore_errors=True)
    capture_output(sys.executable, "-m", "build", "--outdir", directory / "dist", source)
    (wheel,) = directory.glob("dist/*.whl")
    install = ("install", "--quiet", "--only-binary", ":all:")
    for method, requirement in (("wheel", wheel), ("git", f"beamtwin[pva] @ git+{source.as_uri()}")):
        venv = directory / method
        create_venv(venv)
        # torch takes several GB with CUDA: uv links it from its cache, where pip would copy it.
        run_command(uv, "pip", *install, "--python", venv, "torch")
        run_command(venv / "bin" / "pip", *install, requirement)
        check_installed_files(venv, source)
    run_command("make", ".venv/.runtime-installed", cwd=source)  # the prerequisite of `make demo`


def wait_until(condition, demo, log):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        is_waiting = demo.poll() is None and time.monotonic() < deadline
        require(is_waiting, f"the demo exited or timed out:\n{log.read_text()}")
        time.sleep(0.2)
    return result


def read_valid_prediction(addresses):
    """Read the predicted transmission over Channel Access. Return a false value if it is invalid."""
    options = ["--no-repeater", "-d", "time", "--format", "{response.data[0]} {response.metadata.severity}"]
    environment = os.environ | {"EPICS_CA_AUTO_ADDR_LIST": "NO", "EPICS_CA_ADDR_LIST": addresses}
    response = capture_output(
        sys.executable, "-m", "caproto.commandline.get", *options, "TWIN:PRED:TRANSMISSION", env=environment
    )
    match = re.fullmatch(r"([\d.]+) [01]\n", response)  # 1 is MINOR, for a prediction that extrapolates
    return match and 0 < float(match[1]) <= 100 and float(match[1])


def list_session_pids(session_id):
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(process.name)) == session_id:
                pids.append(int(process.name))
    return pids


def check_demo(method, command, directory):
    """Check that the demo serves a valid prediction and the console, and that SIGINT stops it cleanly."""
    with tempfile.TemporaryDirectory() as temporary, Path(temporary, "log").open("w") as stream:
        log = Path(stream.name)
        options = {"cwd": directory, "env": os.environ | {"TMPDIR": temporary}}
        demo = subprocess.Popen(command, stdout=stream, stderr=stream, start_new_session=True, **options)
        try:
            pattern = r"(?s)(http://127\S+).*?EPICS_CA_ADDR_LIST='?(127[\d.: ]+\d)"
            console, addresses = wait_until(lambda: re.search(pattern, log.read_text()), demo, log).groups()
            prediction = wait_until(lambda: read_valid_prediction(addresses), demo, log)
            for page, expected in (("", b"main.js"), ("main.js", b"connect")):
                with urllib.request.urlopen(console + page, timeout=TIMEOUT) as response:
                    require(expected in response.read(), f"{method}: {console}{page} lacks {expected}")
            os.killpg(demo.pid, signal.SIGINT)
            # make may re-raise the signal, and prints "***" if the demo has failed.
            is_clean = demo.wait(TIMEOUT) in (0, -signal.SIGINT * (command[0] == "make"))
            output = log.read_text()
            require(is_clean and not re.search(r"Traceback|Warning|\*\*\*", output), f"{method}:\n{output}")
            remaining = [*list_session_pids(demo.pid), *Path(temporary).glob("beamtwin*")]
            require(not remaining, f"{method}: processes or files remain after the demo: {remaining}")
        finally:
            for pid in list_session_pids(demo.pid):
                os.kill(pid, signal.SIGKILL)
    print(f"{method}: predicted {prediction:.1f} %, served the console and stopped cleanly", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--all", action="store_true", help="check a fresh clone, a wheel and a git URL")
    parser.add_argument("--uv", default="uv", help="the uv executable, for --all")
    parser.add_argument("--directory", type=Path, help="keep the environments in this directory")
    parser.add_argument("--only", choices=("install", "run"), help="run one phase; `run` needs no network")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = (arguments.directory or Path(temporary)).resolve()
        if arguments.only != "run":
            if arguments.all:
                install_from_all_sources(directory, arguments.uv)
            else:
                install_from_readme(directory)
        if arguments.only != "install":
            check_demo(MAKE_DEMO, MAKE_DEMO.split(), directory / "clone" if arguments.all else CHECKOUT)
            for method in ("wheel", "git") if arguments.all else ("pip",):
                check_demo(method, [directory / method / "bin" / "beamtwin", "demo"], directory)


if __name__ == "__main__":
    main()
