"""How functions, results and exceptions travel between `spawn` and its ranks."""

import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle refuses modules of a class of their own, such as `torch.backends.cudnn`.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType and obj.__name__ in sys.modules:
            return importlib.import_module, (obj.__name__,)
        # It also drops the file name that a traceback needs. A notebook's cell has no file, so its lines go along.
        if isinstance(obj, CodeType):
            lines = [] if os.path.exists(obj.co_filename) else linecache.getlines(obj.co_filename)
            return _load_code, (marshal.dumps(obj), lines)
        return super().reducer_override(obj)


def dumps(value: Any) -> bytes:
    _Pickler(pickled := io.BytesIO()).dump(value)
    return pickled.getvalue()


@dataclass
class TakesSignals:
    """A rank's word that it has called `stop_requested`, so that the caller of `spawn` should pass signals on to it."""

    pid: int


class RankTraceback(Exception):
    """The traceback of an exception in another process."""


@dataclass
class Failure:
    """An exception on its way from a rank to the caller of `spawn`."""

    pickled: bytes
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = dumps(error)
        return cls(pickled, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def rebuild(self, rank: int) -> BaseException:
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.__cause__ = RankTraceback(f"on rank {rank}\n{self.trace.rstrip()}")
        return error
