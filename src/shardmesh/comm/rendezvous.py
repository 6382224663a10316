"""How the ranks of a job first meet, in a store that may outlive them.

Note [Attempts]
torchrun's store keeps the keys of ranks that it has since restarted, and its agents count restarts differently: a new
host begins at 0. So no rank can compute a fresh name by itself. Rank 0 makes one up for each attempt, and the others
follow whichever name it published last, unless that attempt's first exchange is over.
"""

import json
import secrets
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardmesh.comm.calls import name_ranks
from shardmesh.errors import CommunicationTimeoutError

_LATEST = "shardmesh/latest"


class Rendezvous:
    """Exchanges through a store. Rank 0 collects the values, so each other rank writes one key and reads one.

    Making one waits until all ranks have.

    Attributes:
        key: The same on all ranks, and different for any other attempt.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._step, self._has_entered = 0, False
        if rank == 0:
            self.key = f"shardmesh/{secrets.token_hex(8)}"
            store.set(_LATEST, self.key)
            self.exchange(None)
        else:
            self.key = "shardmesh/none"
            self._enter(None)  # Until rank 0 comes, this only lets the others tell who is missing.
            self._wait(self._follow_latest)
            self._step += 1

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which JSON must be able to hold."""
        self._enter(value)
        if self._rank == 0:
            self._wait(lambda: len(self._entries()) == self._size)
            values = [value for _, value in sorted(self._entries().items())]
            self._store.set(self._result, zlib.compress(json.dumps(values).encode()))  # type: ignore[arg-type]
        else:
            self._wait(lambda: self._store.check([self._result]))
            values = json.loads(zlib.decompress(self._store.get(self._result)))
        self._step += 1
        return values

    @property
    def _result(self) -> str:
        return f"{self.key}/{self._step}/result"

    def _enter(self, value: Any) -> None:
        line = json.dumps([self._rank, value]) + "\n"
        self._store.append(f"{self.key}/{self._step}/entries", line)  # type: ignore[attr-defined]

    def _entries(self) -> dict[int, Any]:
        return dict(map(json.loads, self._store.get(f"{self.key}/{self._step}/entries").splitlines()))

    def _follow_latest(self) -> bool:
        """Whether the latest attempt has begun with this rank in it. See Note [Attempts]."""
        if self._store.check([_LATEST]) and (latest := self._store.get(_LATEST).decode()) != self.key:
            self.key = latest
            self._has_entered = not self._store.check([self._result])
            if self._has_entered:
                self._enter(None)
        return self._has_entered and self._store.check([self._result])

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Polling lets Ctrl-C through, which the store's own wait does not. Many ranks poll less often."""
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > self._timeout:
                # If all seem to be here, these are an earlier attempt's entries, and rank 0 has begun no new one.
                missing = sorted(set(range(self._size)) - set(self._entries())) or [0]
                message = f"{name_ranks(missing)} did not join the job of {self._size} ranks within {self._timeout:g} s"
                raise CommunicationTimeoutError(message, timeout=self._timeout, missing=missing, rank=self._rank)
            time.sleep(min(waited / 8, 0.05 + self._size / 10_000))
