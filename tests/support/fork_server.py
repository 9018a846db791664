"""Start `beamtwin` commands by forking a server that has imported torch, which saves 2 s of CPU time for each.

`use_fork_server` replaces `subprocess.Popen`, so tests start processes as usual. A forked process is a child of its
caller, has its own environment, working directory and standard streams, and runs the real entry point.
Commands that a shell or `beamtwin demo` starts run in new interpreters. Linux only.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import inspect
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

BEAMTWIN_COMMAND = [sys.executable, "-P", "-m", "beamtwin"]
SERVER_PROCESS_NAME = "fork-server"
# None of these starts a thread or loads libca, which reads its environment once.
PRELOADED_MODULES = (
    *("torch", "numpy.random", "pandas", "pyarrow.parquet", "scipy.optimize", "scipy.stats"),
    *("filelock", "prometheus_client", "numba"),
    *("beamtwin.cli.main", "beamtwin.config.load", "beamtwin.surrogate.model", "beamtwin.optimization.optimize"),
)
# The interpreter or a preloaded module reads the variables with these prefixes only at startup.
STARTUP_VARIABLE_PREFIXES = (
    *("PYTHON", "LANG", "LC_", "LD_", "MALLOC_"),
    *("OMP_", "MKL_", "OPENBLAS_", "CUDA_", "TORCH", "NUMBA_"),
)
# These use libraries that act when the interpreter is finalized. For the others, that only costs 0.5 s of page copies.
FINALIZED_COMMANDS = ("run", "machine", "console", "export")
MAX_REQUEST_BYTES = 1 << 17
MAX_DESCRIPTOR_COUNT = 16
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36


class ForkRequest(NamedTuple):
    """The process to start. The file descriptors that accompany the request get the numbers `descriptors`."""

    command: list[str]
    environment: dict[str, str]
    working_directory: str
    descriptors: list[int]
    start_new_session: bool
    process_group: int  # -1 for the server's


def get_subcommand(command):
    """Return the first argument of the `beamtwin` command line `command`, or None if it has none."""
    return next(iter(command[len(BEAMTWIN_COMMAND) :]), None)


def is_beamtwin_command(command):
    """Return whether `command` runs `beamtwin`, other than the demo, whose tests cover the real startup."""
    return command[: len(BEAMTWIN_COMMAND)] == BEAMTWIN_COMMAND and get_subcommand(command) != "demo"


def is_worker_command(command):
    """Return whether `command` runs the agent's worker process."""
    return len(command) == 3 and command[:2] == [sys.executable, "-c"] and "optimization.worker:" in command[2]


def select_startup_variables(environment):
    """Return the variables of `environment` that a forked process cannot change."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(STARTUP_VARIABLE_PREFIXES) and name != "PYTHONPATH"
    }


def get_import_paths(environment):
    """Return the entries of PYTHONPATH in `environment`."""
    return [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]


def call_prctl(option, argument):
    """Call prctl(2), and raise `OSError` if it fails."""
    if ctypes.CDLL(None, use_errno=True).prctl(option, argument, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


class ForkClient:
    """The client of a fork server, which is already at the other end of `connection` or else starts on first use."""

    def __init__(self, startup_variables, connection=None):
        self.startup_variables = startup_variables
        self._connection = connection
        self._server = None
        self._environment = dict(os.environ)
        self._lock = threading.Lock()

    def can_provide(self, environment):
        """Return whether a forked process with `environment` would behave like a new interpreter."""
        has_startup_hook = any(Path(entry, "sitecustomize.py").exists() for entry in get_import_paths(environment))
        return select_startup_variables(environment) == self.startup_variables and not has_startup_hook

    def fork_process(self, request, descriptors):
        """Start the process of `request` as a child of this one, with copies of `descriptors`. Return its PID."""
        with self._lock:
            if not self._connection:
                self._start_server()
            call_prctl(PR_SET_CHILD_SUBREAPER, 1)  # the server orphans the process, so that this one adopts it
            try:
                socket.send_fds(self._connection, [pickle.dumps(tuple(request))], descriptors)
                response = self._connection.recv(32)
            finally:
                call_prctl(PR_SET_CHILD_SUBREAPER, 0)
        if not response.isdigit():
            raise ChildProcessError(f"the fork server could not start {request.command}")
        return int(response)

    def close(self):
        """Stop the server. The processes that it forked keep running."""
        if self._server:
            self._connection.close()
            self._server.wait()

    def _start_server(self):
        self._connection, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environment = self._environment | {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
        with server_socket:
            self._server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(server_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=[server_socket.fileno()],
            )
        self._connection.recv(32)  # the server has finished its imports


def create_popen_class(client, is_forkable):
    """Return a subclass of `Popen` that starts a command through `client` if `is_forkable(command)` is true."""

    class ForkingPopen(subprocess.Popen):
        def _execute_child(self, *arguments):
            options = inspect.signature(super()._execute_child).bind(*arguments).arguments
            command = list(map(str, options["args"])) if isinstance(options["args"], list | tuple) else []
            environment = dict(os.environ if options["env"] is None else options["env"])
            needs_exec = options["umask"] >= 0 or any(
                options[name] is not None for name in ("executable", "preexec_fn", "uid", "gid", "gids")
            )
            if needs_exec or not (is_forkable(command) and client.can_provide(environment)):
                super()._execute_child(*arguments)
                return
            streams = [options[name] for name in ("p2cread", "c2pwrite", "errwrite")]
            descriptors = {number: number if stream < 0 else stream for number, stream in enumerate(streams)}
            descriptors |= {number: number for number in options["pass_fds"]}
            request = ForkRequest(
                command=command,
                environment=environment,
                working_directory=str(Path(options["cwd"] or ".").resolve(strict=True)),
                descriptors=list(descriptors),
                start_new_session=options["start_new_session"],
                process_group=options["process_group"],
            )
            self.pid = client.fork_process(request, list(descriptors.values()))
            self._child_created = True
            pipe_names = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            self._close_pipe_fds(*(options[name] for name in pipe_names))

    return ForkingPopen


@contextmanager
def use_fork_server():
    """Make `subprocess.Popen` fork the `beamtwin` commands within this context."""
    client = ForkClient(select_startup_variables(os.environ))
    original_class = subprocess.Popen
    if sys.platform == "linux":
        subprocess.Popen = create_popen_class(client, is_beamtwin_command)
    try:
        yield
    finally:
        subprocess.Popen = original_class
        client.close()


def serve_requests(connection):
    """Fork a process for each request on `connection`, and exit at its end. Return the request in that process."""
    caller_name = Path("/proc/self/comm").read_bytes().strip()
    call_prctl(PR_SET_NAME, SERVER_PROCESS_NAME.encode())
    connection.send(b"ready")
    while True:
        payload, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, MAX_DESCRIPTOR_COUNT)
        if not payload:
            os._exit(0)
        request = ForkRequest(*pickle.loads(payload))
        pid_reader, pid_writer = os.pipe()
        if not (intermediate_pid := os.fork()):
            if os.fork():
                os._exit(0)
            call_prctl(PR_SET_NAME, caller_name)
            if request.start_new_session:
                os.setsid()
            elif request.process_group >= 0:
                os.setpgid(0, request.process_group)
            os.write(pid_writer, b"%d" % os.getpid())
            os.close(pid_reader)
            os.close(pid_writer)
            connection.close()
            renumber_descriptors(descriptors, request.descriptors)
            return request
        for descriptor in (pid_writer, *descriptors):
            os.close(descriptor)
        os.waitpid(intermediate_pid, 0)
        connection.send(os.read(pid_reader, 32) or b"failed")
        os.close(pid_reader)


def renumber_descriptors(descriptors, numbers):
    """Move each of `descriptors` to its entry in `numbers`. The two lists may overlap."""
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def start_worker_server(startup_variables):
    """Fork a server from which this agent forks its workers. Return None here, and a worker's request in that worker.

    The agent needs its own server, because it can adopt only a descendant.
    """
    connection, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        connection.close()
        renumber_descriptors([os.open(os.devnull, os.O_RDWR) for _ in range(3)], [0, 1, 2])
        return serve_requests(server_socket)
    server_socket.close()
    connection.recv(32)
    subprocess.Popen = create_popen_class(ForkClient(startup_variables, connection), is_worker_command)
    return None


def run_request(request):
    """Give this process the state of a new interpreter for `request`, and run its command."""
    for entry in set(map(os.path.abspath, get_import_paths(os.environ))) & set(sys.path):
        sys.path.remove(entry)
    os.chdir(request.working_directory)
    os.environ.clear()
    os.environ.update(request.environment)
    time.tzset()
    tempfile.tempdir = None
    sys.path[:0] = map(os.path.abspath, get_import_paths(request.environment))
    importlib.invalidate_caches()
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    if is_worker_command(request.command):
        sys.argv[:] = ["-c"]
        exec(request.command[2], {"__name__": "__main__"})
    else:
        sys.argv[1:] = request.command[len(BEAMTWIN_COMMAND) :]
        try:
            runpy.run_module("beamtwin", run_name="__main__", alter_sys=True)
        except SystemExit as exit_request:
            if get_subcommand(request.command) in FINALIZED_COMMANDS:
                raise
            exit_without_finalization(exit_request.code or 0)


def exit_without_finalization(code):
    """Exit like `sys.exit(code)`, after the threads and the exit handlers, but destroy no object."""
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    """Serve the socket whose file descriptor is the first argument."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    assert "epicscorelibs" not in sys.modules, "a module in PRELOADED_MODULES loads libca"
    gc.freeze()  # a collection in a forked process would copy every page
    request = serve_requests(socket.socket(fileno=int(sys.argv[1])))
    if get_subcommand(request.command) == "run":
        request = start_worker_server(select_startup_variables(os.environ)) or request
    run_request(request)


if __name__ == "__main__":
    main()
