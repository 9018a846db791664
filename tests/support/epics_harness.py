"""Run real EPICS processes and a libca client on free ports of 127.0.0.1. Shared with the benchmarks."""

import asyncio
import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM

import aioca
from fork_server import BEAMTWIN_COMMAND, SERVER_PROCESS_NAME

from beamtwin.ioc.loopback import build_loopback_environment, find_free_port, start_stub_repeater

SERVER_ROLES = ("agent", "machine", "permits")


def find_epics_tool(name):
    """Return the path of the program `name` under EPICS_BASE, or else on the PATH. Return None if it is absent."""
    paths = sorted(Path(os.environ["EPICS_BASE"]).glob(f"bin/*/{name}")) if "EPICS_BASE" in os.environ else []
    return str(paths[0]) if paths else shutil.which(name)


def wait_until(condition, timeout=20.0, message=""):
    """Poll `condition` and return its first truthy result.

    After `timeout` seconds, raise `TimeoutError` with `message`, which is a string or a function that returns one.
    """
    start_time = time.monotonic()
    while not (result := condition()):
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > timeout:
            error_message = message() if callable(message) else message
            raise TimeoutError(error_message or f"the condition is still false after {timeout} s")
        time.sleep(min(max(elapsed_seconds / 40, 0.01), 0.05))  # reading a PV every 10 ms takes 10 % of a core
    return result


class LoopbackNetwork:
    """The EPICS environment and the client event loop, with separate ports for each of `SERVER_ROLES`.

    Create only one per process, because libca reads its environment once.
    """

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._repeater = self.run_coroutine(start_stub_repeater())
        self.ports = {role: find_free_port() for role in SERVER_ROLES}
        self.pva_ports = {role: find_free_port() for role in SERVER_ROLES}
        for name in [name for name in os.environ if name.startswith(("EPICS_CA", "EPICS_PVA"))]:
            del os.environ[name]
        os.environ.update(build_loopback_environment(*self.ports.values()))
        os.environ["EPICS_CA_REPEATER_PORT"] = str(self._repeater.get_extra_info("sockname")[1])
        # The agent's port comes first, because pvget searches only the first port listed for a host.
        os.environ["EPICS_PVA_ADDR_LIST"] = " ".join(f"127.0.0.1:{self.pva_ports[role]}" for role in SERVER_ROLES)
        os.environ["EPICS_PVA_BROADCAST_PORT"] = str(find_free_port())

    def run_coroutine(self, coroutine):
        """Run `coroutine` on the client event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def get_environment(self, role):
        """Return the environment variables for a server process of `role`."""
        ports = {"EPICS_CAS_SERVER_PORT": self.ports[role], "EPICS_PVAS_BROADCAST_PORT": self.pva_ports[role]}
        return {
            **os.environ,
            **{name: str(port) for name, port in ports.items()},
            "EPICS_PVAS_SERVER_PORT": "0",
        }

    def close(self):
        """Close the socket that replaces the CA repeater."""
        self.loop.call_soon_threadsafe(self._repeater.close)
        self.run_coroutine(asyncio.sleep(0))


class EpicsHarness:
    """A working directory, the processes started in it, and a CA client. `__exit__` kills the processes."""

    def __init__(self, network, directory):
        self.network = network
        self.directory = Path(directory)
        self.processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.purge_channels()
        for name in reversed(list(self.processes)):
            self.stop_process(name, SIGKILL)

    def start_process(self, name, command, role=None, ready_text=None, environment=None):
        """Start `command` as the process `name`, on the ports of `role`, and wait for `ready_text` in its log."""
        log_path = self.directory / f"{name}.log"
        with log_path.open("w") as log_file:
            process = self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,  # a C IOC exits when its stdin closes
                stdout=log_file,
                stderr=subprocess.STDOUT,
                cwd=self.directory,
                env={**(self.network.get_environment(role) if role else os.environ), **(environment or {})},
            )
        if ready_text:
            wait_until(
                lambda: ready_text in self.read_log(name) or process.poll() is not None,
                120,
                lambda: self.read_log(name),
            )
            assert process.poll() is None, self.read_log(name)
        return process

    def start_soft_ioc(self, database, role="machine", program="softIoc"):
        """Start a C IOC that serves the records in the text `database`. The process is named `role`."""
        (self.directory / f"{role}.db").write_text(database)
        return self.start_process(
            role, [find_epics_tool(program), "-d", f"{role}.db"], role, "All initialization complete"
        )

    def start_machine(self, config, *options):
        """Start `beamtwin machine` as the process "machine"."""
        return self.start_process("machine", [*BEAMTWIN_COMMAND, "machine", config, *options], "machine", "Serving")

    def start_agent(self, config, *options, environment=None):
        """Start `beamtwin run` as the process "agent"."""
        self.purge_channels("TWIN:")
        return self.start_process(
            "agent", [*BEAMTWIN_COMMAND, "run", config, *options], "agent", "Serving", environment
        )

    def stop_process(self, name, signal_number=SIGTERM):
        """Send `signal_number` to the process `name`, and return its exit code."""
        process = self.processes.pop(name)
        process.send_signal(signal_number)
        process.stdin.close()
        return process.wait(30)

    def send_signal(self, name, signal_number):
        """Send `signal_number` to the process `name`, without waiting."""
        self.processes[name].send_signal(signal_number)

    def get_child_pids(self, name):
        """Return the PIDs of the children of the process `name`, other than its fork server."""
        tasks = Path(f"/proc/{self.processes[name].pid}/task").glob("*/children")
        pids = [int(pid) for task in tasks for pid in task.read_text().split()]
        return [pid for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() != SERVER_PROCESS_NAME]

    def count_unread_bytes(self, role):
        """Return the number of bytes that clients have sent to the CA server of `role`, and that it has not read."""
        local_address = f"0100007F:{self.network.ports[role]:04X}"  # 127.0.0.1
        sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return sum(
            int(queues.split(":")[1], 16) for _, address, _, _, queues, *_ in sockets if address == local_address
        )

    def read_log(self, name):
        """Return the stdout and stderr of the process `name` so far."""
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def run_tool(self, name, *arguments):
        """Run EPICS base's command-line client `name`, and return the completed process."""
        command = [find_epics_tool(name), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    def get(self, pv, **options):
        """Return the value of `pv`, with its alarm and timestamp. An enum is read as its state string."""
        options = {"datatype": aioca.DBR_ENUM_STR, "format": aioca.FORMAT_TIME, "timeout": 15} | options
        return self.network.run_coroutine(aioca.caget(pv, **options))

    def put(self, pv, value):
        """Put `value` to `pv`, wait for completion, and return whether the put succeeded."""
        return self.network.run_coroutine(aioca.caput(pv, value, wait=True, timeout=15, throw=False)).ok

    def monitor(self, pv, **options):
        """Subscribe to `pv`, wait for the first update, and return a list to which every update is appended."""
        updates = []

        async def subscribe():
            defaults = {"datatype": aioca.DBR_ENUM_STR, "format": aioca.FORMAT_TIME, "all_updates": True}
            aioca.camonitor(pv, updates.append, **defaults | options)

        self.network.run_coroutine(subscribe())
        wait_until(lambda: updates, message=f"no first update of {pv}")
        return updates

    def purge_channels(self, prefix=""):
        """Drop the cached channels whose names start with `prefix`.

        libca is slow to reconnect a channel to a restarted server, but a new channel connects at once.
        """

        async def purge_caches():
            channels = aioca._catools._Context.get_channel_cache()._ChannelCache__channels
            for name in [name for name in channels if name.startswith(prefix)]:
                with suppress(Exception):
                    channels.pop(name)._purge()

        self.network.run_coroutine(purge_caches())

    @property
    def message(self):
        return str(self.get("TWIN:MESSAGE", datatype=aioca.DBR_CHAR_STR))

    def wait_for_value(self, pv, *expected_values, timeout=20.0):
        """Wait up to `timeout` seconds until `pv` has one of `expected_values`, and return its value."""
        wait_until(lambda: self.get(pv) in expected_values, timeout, lambda: f"{pv} is {self.get(pv)}: {self.message}")
        return self.get(pv)

    def wait_for_heartbeat(self, min_delay_seconds):
        """Wait for a heartbeat that the agent sent at least `min_delay_seconds` from now.

        The agent's timers that were due within that delay have then run, even on a loaded host.
        """
        min_timestamp = time.time() + min_delay_seconds
        wait_until(lambda: self.get("TWIN:HEARTBEAT").timestamp > min_timestamp, message="no heartbeat from the agent")

    def wait_for_message(self, expected_text):
        """Wait until the agent's MESSAGE contains `expected_text`."""
        wait_until(lambda: expected_text in self.message, message=lambda: f"no {expected_text!r} in {self.message!r}")

    def wait_for_outcome(self, timeout=60.0):
        """Wait up to `timeout` seconds until the proposal state is neither SEARCHING nor APPLYING, and return it."""
        final_states = ("IDLE", "READY", "NO_GAIN", "APPLIED", "REJECTED", "EXPIRED", "ABORTED", "FAILED")
        return self.wait_for_value("TWIN:PROPOSAL:STATE", *final_states, timeout=timeout)

    def propose(self):
        """Put PROPOSE, wait for READY, and return the new proposal's ID."""
        assert self.put("TWIN:PROPOSE", 1), self.message
        assert self.wait_for_outcome() == "READY", self.message
        return int(self.get("TWIN:PROPOSAL:ID"))
