"""Functions that tests run in child processes."""

import os
import signal
import sys
import threading
from types import ModuleType

from beamtwin.osutil.child_process import ChildProcess, RemoteError


def echo_messages(channel):
    """Print to stdout, and send back each message."""
    while True:
        print("a library's output", flush=True)
        channel.send(channel.receive())


def send_pid_and_block(channel):
    """Send this process's PID, and never read from `channel`."""
    channel.send(os.getpid())
    signal.pause()


def start_grandchild(channel):
    """Start a child with the supervised directory that `channel` gives, send that child's PID, and block."""
    child = ChildProcess(send_pid_and_block, supervised_directory=channel.receive())
    channel.send(child.receive())
    signal.pause()


def send_error(channel):
    """Raise an exception that holds a lock and whose class exists only in this process, and send it."""
    module = sys.modules["only_in_child"] = ModuleType("only_in_child")
    module.BeamLoss = type("BeamLoss", (Exception,), {"__module__": module.__name__})
    error = module.BeamLoss("first line\nsecond line")
    error.lock = threading.Lock()
    try:
        raise error from KeyError("the cause")
    except Exception as caught_error:
        channel.send(RemoteError.from_exception(caught_error))


def send_colorsys_function(channel):
    """Send an object whose unpickling would import `colorsys`."""
    import colorsys

    channel.send(colorsys.rgb_to_hsv)
