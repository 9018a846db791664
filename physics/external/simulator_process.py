"""One subprocess of an external simulator, with its scratch directory."""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import TrackerChoice
from beamtwin.osutil.child_process import Channel, ChildProcess
from beamtwin.osutil.process_supervisor import EXIT_SIGNAL_BASE
from beamtwin.physics.tracker import FailedRunError

from .function_server import serve_requests

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
MIN_LOAD_TIMEOUT_SECONDS = 300.0  # for a function's imports, however short the configured timeout
LOG_TAIL_BYTES = 2000


class SimulatorProcess:
    """A supervised subprocess, for either one `run_command` or any number of `call_function` calls."""

    def __init__(self, tracker_config: TrackerChoice) -> None:
        self._tracker_config = tracker_config
        self._directory = Path(tempfile.mkdtemp(prefix="beamtwin-"))
        self.scratch_directory = self._directory / "run"
        self._log_paths = self._directory / "stderr", self._directory / "stdout"
        self._child: ChildProcess | None = None
        self._is_function_loaded = False
        self._is_interrupted = False

    @property
    def is_reusable(self) -> bool:
        return bool(self._is_function_loaded and self._child and self._child.process.poll() is None)

    def reset_scratch(self) -> None:
        """Empty the scratch directory and the logs."""
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        self.scratch_directory.mkdir()
        for file in self._log_paths:
            file.write_bytes(b"")

    def run_command(self, command: Sequence[str], seed: int) -> None:
        """Run `command` with `seed` in BEAMTWIN_SEED. Raise `FailedRunError` on a timeout or a non-zero exit status."""
        process = self._start_child(command, BEAMTWIN_SEED=str(seed)).process
        try:
            if process.wait(self._tracker_config.timeout):
                raise FailedRunError(self._describe_exit())
        except subprocess.TimeoutExpired:
            raise FailedRunError(self._format_timeout(self._tracker_config.timeout)) from None

    def call_function(self, seed: int, output_names: Collection[str]) -> None:
        """Have the function server compute `output_names` with `seed`. Raise `FailedRunError` if the call fails."""
        if error_message := self._send_request((seed, list(output_names)), self._tracker_config.timeout):
            raise FailedRunError(error_message)

    def load_function(self) -> None:
        """Start the function server, and wait until it has loaded the entry point."""
        name = self._tracker_config.name
        self._start_child(serve_requests)
        try:
            error_message = self._send_request(name, max(self._tracker_config.timeout, MIN_LOAD_TIMEOUT_SECONDS))
        except FailedRunError as error:
            error_message = f"the entry point '{name}' does not load ({error})"
        if error_message:
            raise BeamtwinError(f"tracker: {error_message}")
        self._is_function_loaded = True

    def interrupt(self) -> None:
        """Make the supervisor terminate the process group. Thread-safe."""
        self._is_interrupted = True
        if self._child:
            self._child.disconnect()

    def close(self) -> None:
        """Terminate the process, wait for it and remove its directory."""
        if self._child:
            self._child.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def read_log_tail(self) -> str:
        """Return the last line of standard error, or else of standard output, as a suffix for an error message."""
        for file in filter(Path.exists, self._log_paths):
            with file.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
                if lines := log.read().decode(errors="replace").strip().splitlines():
                    return f"; last output line: {lines[-1].strip()}"
        return ""

    def _start_child(self, target: Callable[[Channel], None] | Sequence[str], **environment: str) -> ChildProcess:
        # Dask sets these variables on its workers, and floating-point summation order can depend on them.
        environment |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(self._tracker_config.threads))
        environment["PYTHONHASHSEED"] = "0"
        if self._child:  # a function server that has exited since the pool checked it
            self._child.close()
        stderr_path, stdout_path = self._log_paths
        with stderr_path.open("ab") as stderr, stdout_path.open("ab") as stdout:
            self._child = ChildProcess(
                target, environment, self._directory, cwd=self.scratch_directory, stdout=stdout, stderr=stderr
            )
        if self._is_interrupted:  # before the child existed
            self._child.disconnect()
        return self._child

    def _send_request(self, request: object, timeout: float) -> str | None:
        assert self._child
        self._child.send(request)
        try:
            error_message: str | None = self._child.receive(timeout, plain_data_only=True)
        except EOFError:
            raise FailedRunError(self._describe_exit()) from None
        except (TimeoutError, pickle.UnpicklingError) as error:
            reason = self._format_timeout(timeout) if isinstance(error, TimeoutError) else f"invalid response ({error})"
            self.close()
            raise FailedRunError(reason) from None
        return error_message

    def _format_timeout(self, timeout: float) -> str:
        return f"still running after the `timeout` of {timeout:g} s{self.read_log_tail()}"

    def _describe_exit(self) -> str:
        assert self._child
        status = self._child.process.wait()
        signal_names = {EXIT_SIGNAL_BASE + number: number.name for number in signal.Signals}
        reason = f"killed by {signal_names[status]}" if status in signal_names else f"exit status {status}"
        return reason + self.read_log_tail()
