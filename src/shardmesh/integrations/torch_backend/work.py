"""Our handles, as the objects that PyTorch waits on."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.distributed import PythonWork
from shardmesh.comm.handle import Handle
from shardmesh.errors import CommunicationTimeoutError


class Promise(Handle[Any]):
    """A handle that its maker completes."""

    def keep(self, fn: Callable[[], object]) -> None:
        """Completes with the result or the error of `fn`."""
        try:
            self._value = fn()
        except BaseException as error:
            self._error = error
        self._finish()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._finish()


class Work(PythonWork):
    """Done when all `handles` are, which for a blocking call are none. `outputs` are the tensors that it writes."""

    def __init__(self, handles: Sequence[Handle[Any]], outputs: list[Tensor]) -> None:
        super().__init__()
        self.handles, self.outputs = handles, outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        for handle in self.handles:
            if not timeout:
                handle.wait()
            elif not handle.try_wait(seconds := timeout.total_seconds()):
                message = f"the operation did not end within {seconds:g} s. It goes on: wait again, or for longer."
                raise CommunicationTimeoutError(message, timeout=seconds)
        return True

    def is_completed(self) -> bool:
        return all(handle.done() for handle in self.handles)

    def exception(self) -> Exception | None:
        try:
            for handle in self.handles:
                handle.try_wait(0)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        return self.handles[0].wait()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        devices: list[Any] = [x.device for x in self.outputs[:1] if x.is_cuda]
        ended: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # C++ sees an error only if a callback raised it. A GPU callback has a stream of its own, which waits for the
        # collective in place of the caller's.
        future = ended.then(lambda _: self.result())
        waiting = iter(self.handles)

        def advance(_: object = None) -> None:
            if (handle := next(waiting, None)) is None:
                ended.set_result(None)
            else:
                handle.add_done_callback(advance)

        advance()
        return future
