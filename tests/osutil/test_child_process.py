"""Messages, errors and lifetimes of real child processes."""

import asyncio
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import child_targets
import pytest
from epics_harness import wait_until
from external_simulator import is_running

from beamtwin.osutil.async_child_process import AsyncChildProcess
from beamtwin.osutil.child_process import ChildProcess, RemoteError

LARGE_MESSAGE = bytes(range(256)) * 20_000  # exceeds a socket's buffer


def test_messages_from_concurrent_threads_arrive_intact():
    messages = [(index, LARGE_MESSAGE) for index in range(4)]
    with closing(ChildProcess(child_targets.echo_messages)) as child, ThreadPoolExecutor(4) as executor:
        list(executor.map(child.send, messages))
        assert sorted(child.receive() for _ in messages) == messages


def test_channel_is_usable_after_receive_timeout():
    with closing(ChildProcess(child_targets.echo_messages)) as child:
        with pytest.raises(TimeoutError):
            child.receive(timeout=0.01)
        child.send("late")
        assert child.receive() == "late"


def test_killed_child_causes_eof_error():
    with closing(ChildProcess(child_targets.send_pid_and_block)) as child:
        child.send(LARGE_MESSAGE)
        os.kill(child.receive(), signal.SIGKILL)
        with pytest.raises(EOFError):
            child.receive()


def test_unpicklable_error_of_unimportable_class_arrives_with_traceback():
    with closing(ChildProcess(child_targets.send_error)) as child:
        error = child.receive()
    assert isinstance(error, RemoteError)
    assert str(error) == "BeamLoss: first line"
    (note,) = error.__notes__
    assert all(text in note for text in ("KeyError: 'the cause'", "in send_error", "second line")), note


def test_plain_data_only_rejects_message_that_imports(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with (
        closing(ChildProcess(child_targets.send_colorsys_function)) as child,
        pytest.raises(pickle.UnpicklingError, match=r"got colorsys\.rgb_to_hsv"),
    ):
        child.receive(plain_data_only=True)
    assert "colorsys" not in sys.modules


@pytest.mark.parametrize("is_supervised", [False, True])
def test_child_exits_when_parent_is_killed(tmp_path, is_supervised):
    (directory := tmp_path / "scratch").mkdir()
    with closing(ChildProcess(child_targets.start_grandchild)) as parent:
        parent.send(directory if is_supervised else None)
        child_pid = parent.receive()
        assert is_running(child_pid)
        assert os.getpgid(child_pid) == child_pid
        parent.process.kill()
    wait_until(lambda: not is_running(child_pid) and directory.exists() != is_supervised)


def test_async_child_does_not_block_event_loop_while_stopped():
    async def exchange_message():
        async with aclosing(AsyncChildProcess(child_targets.echo_messages)) as child:
            child.process.send_signal(signal.SIGSTOP)
            child.send(LARGE_MESSAGE)
            response = asyncio.create_task(child.receive_async())
            await asyncio.sleep(0)
            assert not response.done()
            child.process.send_signal(signal.SIGCONT)
            return await response

    assert asyncio.run(exchange_message()) == LARGE_MESSAGE


def test_async_close_terminates_child_after_cancelled_receive():
    async def cancel_receive():
        async with aclosing(AsyncChildProcess(child_targets.send_pid_and_block)) as child:
            await child.receive_async()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(child.receive_async(), 0.01)
        return child.process.returncode

    assert asyncio.run(cancel_receive()) == -signal.SIGTERM
