"""Runs constructors on the meta device, and notes on a tape what they do."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.dispatch import OperatorMode, operator_name, without_modes, written_arguments
from shardmesh.checkpoint.tape import FILLS, Tape, is_dense_meta

_FACTORIES = {"empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "eye"}
_OWN_CONSTRUCTORS = ("shardmesh.parallel.tp.layers", "shardmesh.cli", "shardmesh.checkpoint.empty")
# These only pass on a constructor's call, so they do not tell whose it is.
_GO_BETWEENS = {f"shardmesh.checkpoint.{name}" for name in ("recorder", "recipes", "tape")}
_GO_BETWEENS |= {f"shardmesh._torch.{name}" for name in ("hooks", "initialisers", "tensor")}
_META = torch.device("meta")
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_IS_META, _SET_DATA = Tensor.is_meta.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_WATCHED = {*_READS, _IS_META, _SET_DATA, torch.tensor, torch.as_tensor}


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    with tape.opened(), _Functions(tape), _Operators(tape):
        yield


def _called_by_shardmesh() -> bool:
    """Sharding inside `empty_init` needs real buffers for its messages."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module not in _GO_BETWEENS and module.partition(".")[0] != "torch":
            return module.startswith("shardmesh.") and not module.startswith(_OWN_CONSTRUCTORS)
        frame = frame.f_back
    return False


class _Operators(OperatorMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs, name = self._tape, kwargs or {}, operator_name(operator)
        tensors = tensors_in(args, kwargs)
        if _called_by_shardmesh() or any(x.device.type == "meta" and not tape.view(x) for x in tensors):
            return operator(*args, **kwargs)
        random = torch.Tag.nondeterministic_seeded in operator.tags
        if name in FILLS and len(tensors) == 1 and tensors[0].device.type == "meta":
            # Their meta kernels would change nothing, and some are slow Python that imports the compiler.
            tape.note(operator, name, (args, kwargs), tensors, [], random)
            return tensors[0]
        written = written_arguments(operator, args, kwargs) if tensors else []
        is_factory = not tensors and (random or name in _FACTORIES) and args[:1] != ([0],)  # `empty(0)`: lazy modules
        creates = is_factory or kwargs.get("device") == _META
        deferred = (creates or any(map(tape.view, tensors))) and all(map(tape.view, written))
        if deferred and kwargs.get("layout") in (None, torch.strided):
            meta = map_tensors(lambda x: x if tape.view(x) or not x.ndim else x.to("meta"), (args, kwargs))
            if creates or "device" in kwargs:
                meta, kwargs = (meta[0], {**meta[1], "device": _META}), {**kwargs, "device": None}
            try:
                result = operator(*meta[0], **meta[1])
            except (RuntimeError, NotImplementedError):  # It depends on values, as `item` and `nonzero` do.
                if written:
                    raise
            else:
                if all(map(is_dense_meta, results := tensors_in([result], {}))):
                    tape.note(operator, name, (args, kwargs), written, results, random)
                    return result
        args, kwargs = map_tensors(lambda x: tape.values([view])[0] if (view := tape.view(x)) else x, (args, kwargs))
        if random:
            tape.pin()
        return operator(*args, **kwargs)


class _Functions(TorchFunctionMode):
    """Handles the few calls that reach no operator."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if function not in _WATCHED:
            return function(*args, **kwargs)
        view = tape.view(args[0]) if args and isinstance(args[0], Tensor) else None
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            kwargs = {**kwargs, "device": "cpu"}
        elif view and function in _READS:
            args = (tape.values([view])[0], *args[1:])
        elif function == _SET_DATA and bool(view) != bool(source := tape.view(args[1])):
            args = (args[0], tape.values([source])[0] if source else args[1].to("meta"))
        elif view and function == _IS_META:
            self._note_skipped_initialiser(args[0])
        return function(*args, **kwargs)

    def _note_skipped_initialiser(self, tensor: Tensor) -> None:
        """Some of `torch.nn.init`, such as trunc_normal_, return at once for a meta tensor. They become one step."""
        frame: Any = sys._getframe(2)
        while frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        if frame.f_globals is vars(torch.nn.init) and frame.f_locals.get("tensor") is tensor:
            code = frame.f_code
            args = tuple(frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
            with without_modes():
                self._tape.note(frame.f_globals[code.co_name], code.co_name, (args, {}), [tensor], [], True)
