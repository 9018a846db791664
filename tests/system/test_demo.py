"""`beamtwin demo`, driven by the commands that it prints."""

import re
import signal
import subprocess
import urllib.request
from pathlib import Path

from epics_harness import BEAMTWIN_COMMAND, wait_until


def parse_status_lines(harness):
    """Return (predicted transmission, measured transmission, proposal state) from each status line of the demo."""
    lines = re.findall(
        r"^transmission predicted (\S+) \S+ measured (\S+) %.* (\w+)$", harness.read_log("demo"), re.MULTILINE
    )
    return [(float(predicted), float(measured), state) for predicted, measured, state in lines]


def run_printed_command(harness, verb):
    """Wait for the demo to print a shell command that puts to TWIN:`verb`, and run the last one."""
    command = wait_until(
        lambda: re.findall(rf"^ +(EPICS_CA.* TWIN:{verb} \d+)$", harness.read_log("demo"), re.MULTILINE)
    )[-1]
    subprocess.run(command, shell=True, check=True, capture_output=True, timeout=60)


def get_listen_addresses(pid):
    """Return the local addresses, in /proc's hexadecimal form, on which the process `pid` listens for TCP."""
    inodes = {str(link.readlink())[8:-1] for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()}
    rows = [row.split() for table in ("tcp", "tcp6") for row in Path(f"/proc/net/{table}").read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[9] in inodes and row[3] == "0A"}


def test_demo_accept_raises_transmission_and_sigint_stops_all_processes(harness):
    (harness.directory / "tmp").mkdir()
    demo = harness.start_process(
        "demo",
        [*BEAMTWIN_COMMAND, "demo"],
        ready_text="predicted",
        environment={"TMPDIR": str(harness.directory / "tmp")},
    )
    predicted, initial_transmission, _ = wait_until(lambda: parse_status_lines(harness))[0]
    assert 20 < initial_transmission < 80
    assert abs(predicted - initial_transmission) < 3
    assert [get_listen_addresses(pid) for pid in (demo.pid, *harness.get_child_pids("demo"))] == [{"0100007F"}] * 3

    run_printed_command(harness, "PROPOSE")
    wait_until(lambda: "To accept proposal 1" in harness.read_log("demo"), 60)
    run_printed_command(harness, "ACCEPT")
    wait_until(lambda: parse_status_lines(harness)[-1][2] == "APPLIED", message=lambda: harness.read_log("demo"))
    assert parse_status_lines(harness)[-1][1] > 92
    with urllib.request.urlopen(re.findall(r"http\S+", harness.read_log("demo"))[0] + "main.js") as script:
        assert b"connect" in script.read()

    child_pids = harness.get_child_pids("demo")
    log_before_stop = harness.read_log("demo")
    assert harness.stop_process("demo", signal.SIGINT) == 0
    # libca prints "only loopback found" on a host with no other interface.
    later_lines = harness.read_log("demo").removeprefix(log_before_stop).splitlines()
    assert all("predicted" in line or "only loopback found" in line for line in later_lines)
    assert not any(Path(f"/proc/{child_pid}").exists() for child_pid in child_pids)
    assert not list((harness.directory / "tmp").glob("beamtwin*"))
