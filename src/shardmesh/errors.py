"""The exceptions that shardmesh raises. Bad arguments get Python's own ValueError and TypeError."""

from collections.abc import Iterable

__all__ = [
    "CheckpointError",
    "CommunicationError",
    "CommunicationTimeoutError",
    "PeerLostError",
    "RankMismatchError",
]


class CommunicationError(RuntimeError):
    """A group cannot go on. `rank` is the rank, within that group, that raised the error."""

    def __init__(self, message: str, *, rank: int | None = None, backend: str | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.backend = backend


class CommunicationTimeoutError(CommunicationError):
    """The ranks in `missing` did not arrive within `timeout` seconds."""

    def __init__(
        self,
        message: str,
        *,
        timeout: float | None = None,
        missing: Iterable[int] = (),
        rank: int | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(message, rank=rank, backend=backend)
        self.timeout = timeout
        self.missing = list(missing)


class RankMismatchError(CommunicationError):
    """Ranks made different calls: `expected` is the first rank's, and `actual` one that differs from it."""

    def __init__(
        self,
        message: str,
        *,
        expected: object = None,
        actual: object = None,
        rank: int | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(message, rank=rank, backend=backend)
        self.expected = expected
        self.actual = actual


class PeerLostError(CommunicationError):
    """Rank `peer` died, or left the group, while others needed it."""

    def __init__(
        self, message: str, *, peer: int | None = None, rank: int | None = None, backend: str | None = None
    ) -> None:
        super().__init__(message, rank=rank, backend=backend)
        self.peer = peer


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, does not fit the model, or could not be written."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """No save has been completed at this path."""


class CheckpointTypeError(CheckpointError, TypeError):
    """A value cannot be saved without pickling it."""
