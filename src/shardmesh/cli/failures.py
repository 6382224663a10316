"""The failures that a user can mend, each as one message with no traceback."""

import errno
import os
import sys

from shardmesh.cli.common import Refusal
from shardmesh.errors import CheckpointError, CommunicationError, PeerLostError

_LESS_MEMORY = (
    "To train in less, lower --batch-size or --seq-len and raise --accumulate, or add --activation-checkpointing or "
    "--lora. shardmesh plan tells what fits."
)
# Libraries in C++ and Rust raise these as a RuntimeError, so only the text tells.
_NO_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", os.strerror(errno.ENOMEM).lower())
_NO_FILES = os.strerror(errno.EMFILE).lower()


def explain(error: BaseException) -> str | None:
    """The message, or None for a fault of the program, whose traceback is needed."""
    if isinstance(error, Refusal):
        return str(error)
    for cause in _causes(error):
        text = str(cause).strip().partition("\n")[0]
        if isinstance(cause, MemoryError) or any(words in text.lower() for words in _NO_MEMORY):
            return f"out of memory ({text or type(cause).__name__}).\n{_LESS_MEMORY}"
        if _NO_FILES in text.lower():
            return "too many open files. Raise the limit, as with `ulimit -n 4096`, or start fewer --ranks."
    if isinstance(error, PeerLostError) and "signal 9" in str(error):
        return f"{error}. The system does that when it is out of memory.\n{_LESS_MEMORY}"
    return str(error) if isinstance(error, CheckpointError | CommunicationError) else None


def tell(message: str) -> None:
    print(f"shardmesh: {message}", file=sys.stderr, flush=True)


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes
