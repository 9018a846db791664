"""Child processes that exchange pickled messages with their parent, and exit when it does.

A parent and its child share one socket. The kernel closes the parent's end however the parent exits, even on SIGKILL,
and the child then gets SIGTERM. `multiprocessing.Process` lacks that, a per-child environment and a process group.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from . import process_supervisor

MAX_POLL_SECONDS = 86_400.0  # poll(2) takes a 32-bit count of milliseconds


class RemoteError(Exception):
    """An exception from another process. Its message is one line, and its note holds the original traceback."""

    @classmethod
    def from_exception(cls, error: BaseException) -> RemoteError:
        """Return a picklable equivalent of `error`, which itself may not pickle or have an importable class."""
        details = traceback.TracebackException.from_exception(error)
        first_line = str(details).strip().partition("\n")[0]
        remote_error = cls(f"{type(error).__name__}: {first_line}")
        remote_error.add_note("".join(details.format()).rstrip())
        return remote_error


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"expected plain data, got {module_name}.{name}")


class Channel:
    """One end of the socket between a parent and its child. It owns the file `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="sender")

    def send(self, message: object) -> None:
        """Pickle `message` and queue it without blocking. Thread-safe. It is dropped if the peer has disconnected."""
        self._sender.submit(self._connection.send_bytes, pickle.dumps(message))

    def receive(self, timeout: float = math.inf, plain_data_only: bool = False) -> Any:
        """Return the next message. Raise `TimeoutError` after `timeout` seconds, or `EOFError` on disconnection.

        With `plain_data_only`, a message that would import or call anything raises `pickle.UnpicklingError`.
        """
        while not self._connection.poll(min(timeout, MAX_POLL_SECONDS)):
            timeout -= MAX_POLL_SECONDS
            if timeout <= 0:
                raise TimeoutError
        try:
            payload = self._connection.recv_bytes()
        except OSError as error:  # the peer exited within a message, or left one unread
            raise EOFError from error
        return _PlainDataUnpickler(io.BytesIO(payload)).load() if plain_data_only else pickle.loads(payload)


class ChildProcess(Channel):
    """A child process, and the parent's channel to it.

    The child has its own process group, so a terminal's Ctrl-C reaches only the parent, which decides when to stop it.

    Args:
        target: A module-level function, which a new interpreter calls with its `Channel`; or a command line.
        environment: The variables to add to this process's environment.
        supervised_directory: If given, `process_supervisor` runs the child, terminates its whole process group, and
            removes this directory on disconnection. A command line needs that in order to exit with the parent.
        popen_options: Passed to `subprocess.Popen`.
    """

    def __init__(
        self,
        target: Callable[[Channel], None] | Sequence[str],
        environment: Mapping[str, str] | None = None,
        supervised_directory: Path | None = None,
        **popen_options: Any,
    ) -> None:
        is_supervised = supervised_directory is not None
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            descriptor = child_socket.fileno()
            command = _build_python_command(target, descriptor, is_supervised) if callable(target) else target
            if is_supervised:
                supervisor = [sys.executable, "-I", "-S", process_supervisor.__file__]
                command = [*supervisor, str(descriptor), str(supervised_directory), *command]
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                start_new_session=is_supervised,  # detaches a user's program from the terminal
                process_group=None if is_supervised else 0,
                **popen_options,
            )
            self._socket = parent_socket.dup()
            super().__init__(parent_socket.detach())

    def disconnect(self) -> None:
        """Make the child terminate, and a blocked `receive` raise `EOFError`. Thread-safe and idempotent."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Disconnect, wait for the child to exit, and release the socket. Idempotent."""
        self.disconnect()
        self.process.wait()
        self._sender.shutdown()
        self._connection.close()
        self._socket.close()


def _build_python_command(function: Callable[[Channel], None], descriptor: int, is_supervised: bool) -> list[str]:
    import_paths = [str(Path(entry).absolute()) for entry in sys.path]
    arguments = f"{function.__module__}:{function.__name__}", descriptor, is_supervised
    script = f"import sys; sys.path[:] = {import_paths!r}; from {__name__} import _run_child; _run_child{arguments!r}"
    return [sys.executable, "-c", script]


def _run_child(function_name: str, descriptor: int, is_supervised: bool) -> None:
    def terminate_on_disconnection() -> None:
        process_supervisor.wait_for_disconnection(descriptor)
        os.kill(os.getpid(), signal.SIGTERM)

    os.set_inheritable(descriptor, False)  # a grandchild's copy would hide this process's exit from the parent
    if not is_supervised:
        threading.Thread(target=terminate_on_disconnection, daemon=True).start()
    function = pkgutil.resolve_name(function_name)
    with suppress(EOFError):
        function(Channel(os.dup(descriptor)))  # a channel closes its descriptor, which that thread still polls
