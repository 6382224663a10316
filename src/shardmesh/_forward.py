"""Takes the place of one module's `forward`, or of another of its methods."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


class StandIn:
    """An instance attribute that hides the method `own`. Unlike a hook, it sees direct calls, and exceptions."""

    module: Any

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module, self._method, self._hidden = module, method, vars(module).get(method)
        self.own: Callable[..., Any] = getattr(module, method, None)  # type: ignore[assignment]
        functools.update_wrapper(self, self.own, updated=())  # type: ignore[arg-type]  # generate reads the signature
        self.__code__ = type(self).__call__.__code__  # torch.compile takes nothing without one
        vars(module)[method] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        """Gives the method back. Someone who has wrapped this in turn may still call it afterwards."""
        if vars(self.module).get(self._method) is self:
            del vars(self.module)[self._method]
            if self._hidden is not None:
                vars(self.module)[self._method] = self._hidden
