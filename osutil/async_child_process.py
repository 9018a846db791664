"""The asyncio interface of a child process. It is a separate module so that children need not import asyncio."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .child_process import Channel, ChildProcess


class AsyncChildProcess(ChildProcess):
    """A child process that runs `target`, and whose blocking operations can be awaited. It must be closed."""

    def __init__(self, target: Callable[[Channel], None], environment: Mapping[str, str] | None = None) -> None:
        super().__init__(target, environment)
        # Calls can block for the child's lifetime, so they must not occupy the event loop's default executor.
        self._receiver = ThreadPoolExecutor(1, thread_name_prefix="receiver")

    async def receive_async(self) -> Any:
        """Return the next message, or raise `EOFError`. If this is cancelled, that message is lost."""
        return await asyncio.wrap_future(self._receiver.submit(self.receive))

    async def wait_async(self) -> int:
        """Wait for the child to exit, and return its exit status, or the negated number of a fatal signal."""
        return await asyncio.wrap_future(self._receiver.submit(self.process.wait))

    def start_closing(self) -> Future[None]:
        """Disconnect, and return a future that completes once the child has exited and the socket is released."""
        self.disconnect()
        closed = self._receiver.submit(self.close)
        self._receiver.shutdown(wait=False)
        return closed

    async def aclose(self) -> None:
        """Disconnect, wait for the child to exit, and release the socket."""
        await asyncio.shield(asyncio.wrap_future(self.start_closing()))
