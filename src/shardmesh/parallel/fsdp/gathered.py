"""The tensors that modules compute on, and the autograd operation that ties them to the parameters.

A weight gets the cheapest class that does what it needs:

    Gathered    Computes as a plain tensor, at no cost. Its in-place methods go to the parameter's owner.
    Watched     Also sees every function: to take the fastest product, and to notice writes of any spelling.
    Converted   Also casts the other operands of functions that refuse mixed dtypes, under `compute_dtype`.

A parameter of a subclass gets a class that derives from that one too.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.autograd import alias_as, in_dispatch_mode, no_torch_function
from shardmesh._torch.linear import linear, prefers_onednn
from shardmesh._torch.tensor import hide_from_compiler, is_alias, without_interception
from shardmesh.comm import Group
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor.owner import AveragedLater

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_LARGE = 1 << 13
_OPERATORS = [f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow")]
_METHODS = [name for name in dir(Tensor) if name.endswith("_") and name[0] != "_" and name != "requires_grad_"]
_WRITES = frozenset([*_METHODS, *_OPERATORS])
# These change where a tensor lies, or its shape, and not its values.
_MOVES = (
    "as_strided_",
    "resize_",
    "resize_as_",
    "set_",
    "squeeze_",
    "swapaxes_",
    "swapdims_",
    "t_",
    "transpose_",
    "unsqueeze_",
)


def _spellings(names: str) -> frozenset[Callable[..., Any]]:
    spaces = (torch, Tensor, F)
    return frozenset(getattr(space, name) for name in names.split() for space in spaces if hasattr(space, name))


_VIEWS = _spellings(
    "__getitem__ chunk diagonal flatten narrow permute reshape select split squeeze t transpose unbind unsqueeze view"
) | {Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
# Functions that raise on mixed dtypes. The norms do so only for their input, and may have buffers to update.
_NORMS = _spellings("group_norm instance_norm layer_norm")
_PRODUCTS = _spellings(
    "__matmul__ __rmatmul__ addbmm addmm addmv baddbmm bilinear bmm cdist dot einsum embedding_bag grouped_mm inner "
    "linear matmul mm mv prelu tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell multi_head_attention_forward "
    "scaled_dot_product_attention"
)


class Gathered(AveragedLater):
    """A whole weight during forward, or a view of one.

    It is either a passing copy, where a write would be lost, or memory that all ranks share, where it would count
    once for each rank. So the parameter's owner makes the write: see Note [Writes in forward]. One in a spelling that
    this class cannot see is found afterwards, by the version counter, and is an error.
    """

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    _weight: Weight | None = None  # None once it has memory of its own
    _is_param = False  # makes isinstance(weight, nn.Parameter) hold for the weight itself
    _is_data = False  # whether it came through `.data`, so that autograd does not hear of writes to it

    @property
    def averaged_over(self) -> Group | None:
        return self._weight.same_batch if self._is_param and self._weight is not None else None

    def with_summed_gradient(self) -> Tensor:
        return _TimesRanks.apply(self)

    def twin(self) -> Self:
        """Another tensor for the whole weight, with no history."""
        twin = alias_as(type(self), self)
        vars(twin).update(vars(self))
        return twin

    @hide_from_compiler
    def detach(self) -> Tensor:
        with without_interception():
            return self._linked(Tensor.detach(self), Watched, self._is_data)

    @property  # type: ignore[override]
    @hide_from_compiler
    def data(self) -> Tensor:
        with without_interception():
            # The mode that watches a compiled graph's first run accepts only parameters whose `data` is plain.
            return Tensor.detach(self) if in_dispatch_mode() else self._linked(Tensor.detach(self), Watched, True)

    @data.setter
    @hide_from_compiler
    def data(self, value: Tensor) -> None:
        with without_interception():
            if self._weight is None or not self._is_param:
                return self._move_to(value)
            if (value.shape, value.device) != (self.shape, self.device):
                raise written_in_forward(self._weight.plan.name, "it would change the shape or the device")
            if value.data_ptr() == self.data_ptr() and value.stride() == self.stride():  # as after `weight.data *= 2`
                return None
            for alias in list(self._weight.aliases.values()):  # these keep the old values
                alias._move_to(Tensor.detach(alias).clone())
            return _write(Tensor.copy_, self, (self, value), {})

    def __getitem__(self, index: Any) -> Tensor:
        result = Tensor.__getitem__(self, index)
        return result if torch.compiler.is_compiling() else self._link_views(result)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self._plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> Tensor:
        with without_interception():
            return Tensor.detach(self).clone()

    def _move_to(self, memory: Tensor) -> None:
        Tensor.data.__set__(self, memory)  # type: ignore[attr-defined]
        if self._weight is not None:
            self._weight.aliases.pop(id(self), None)
            self._weight = None

    def _linked(self, view: Tensor, cls: type["Gathered"], is_data: bool) -> Tensor:
        """`view`, which is a plain view of this tensor, as one whose writes reach the parameter."""
        if self._weight is None:
            return view
        linked = view.as_subclass(Converted if isinstance(self, Converted) else cls)
        vars(linked).update(_weight=self._weight, _is_data=is_data)
        self._weight.aliases[id(linked)] = linked
        return linked

    def _link_views(self, result: Any) -> Any:
        def link(x: Tensor) -> Tensor:
            # Autograd refuses writes to a view that it records. That one matters only if it is to cast operands.
            matters = type(x) is Tensor and (isinstance(self, Converted) or not torch.is_grad_enabled() or x.is_leaf)
            is_view = matters and x.dtype is self.dtype and is_alias(x, self)
            return self._linked(x, Gathered, self._is_data) if is_view else x

        with without_interception():
            return map_tensors(link, result)


def _writing_method(name: str) -> Callable[..., Any]:
    func = getattr(Tensor, name)

    @functools.wraps(func)
    def method(self: Gathered, *args: Any, **kwargs: Any) -> Any:
        return _write(func, self, (self, *args), kwargs)

    return method


for _name in _WRITES:
    setattr(Gathered, _name, _writing_method(_name))


class Watched(Gathered):
    """A weight that sees every function that it is passed to, for a few microseconds each."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and not all(kind is Tensor or kind in _OURS for kind in types):
            return NotImplemented
        with without_interception():
            kwargs = kwargs or {}
            if Converted in types:
                args, kwargs = _cast_operands(func, args, kwargs)
            if func is F.linear and not kwargs and args[1].ndim == 2:
                return linear(*args)
            # How transformers' Conv1D spells it.
            if func is torch.addmm and not kwargs and len(args) == 3 and args[0].shape == args[2].shape[1:]:
                return linear(args[1], args[2].t(), args[0])
            return func(*args, **kwargs) if torch.compiler.is_compiling() else call(func, args, kwargs)


class Converted(Watched):
    """A weight in `compute_dtype`. What the model keeps in float32, such as a buffer, may still meet it."""


_OURS = (Gathered, Watched, Converted)


def call(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls a function of PyTorch, or a method of Tensor, as if `Gathered` had seen it."""
    name = getattr(func, "__name__", "")
    first = args[0] if args else kwargs.get("input", kwargs.get("tensor"))
    if isinstance(out := kwargs.get("out"), Gathered):
        return _write(func, out, args, kwargs)
    if not isinstance(first, Gathered):
        return func(*args, **kwargs)
    if name in _WRITES or kwargs.get("inplace"):
        return _write(func, first, args, kwargs)
    if name in ("__get__", "__set__") and func.__self__ is Tensor.data:  # type: ignore[attr-defined]
        return getattr(Gathered.data, name)(*args)
    if name == "detach":
        return first.detach()
    result = func(*args, **kwargs)
    return first._link_views(result) if func in _VIEWS else result


def _cast_operands(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if func not in _PRODUCTS and func not in _NORMS:
        return args, kwargs
    dtype = next(x.dtype for x in tensors_in(args, kwargs) if isinstance(x, Converted))

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.dtype is not dtype and x.is_floating_point() else x

    if func in _NORMS:
        return (*map(cast, args[:1]), *args[1:]), kwargs
    return map_tensors(cast, args), map_tensors(cast, kwargs) if kwargs else kwargs


@hide_from_compiler
def _write(func: Callable[..., Any], target: Gathered, args: Args, kwargs: Kwargs) -> Any:
    """Runs a call that writes `target`, on the master weight and in its precision."""
    weight = target._weight
    with without_interception():
        if weight is None or func.__name__ in ("detach_", "share_memory_"):
            return func(*args, **kwargs)
        if func.__name__ in _MOVES or weight.rewrite is None:
            raise written_in_forward(weight.plan.name, f"{func.__name__} cannot be applied to the shards")
        if target.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        place = (target.size(), target.stride(), target.storage_offset())

        def change(master: Tensor) -> None:
            part = master.as_strided(*place)

            def precise(x: Tensor) -> Tensor:
                if x is target:
                    return part
                return x.to(master.dtype) if x.dtype is target.dtype else x

            operands, named = map_tensors(precise, (args, kwargs))
            if func is Tensor.copy_:  # a value that only went through the lower precision has not changed
                operands = (part, torch.where(part.to(target.dtype) == operands[1], part, operands[1]))
            func(*operands, **named)

        if (master := weight.rewrite(change, not target._is_data)) is not None:
            Tensor.data.__get__(target).copy_(master.as_strided(*place))  # type: ignore[attr-defined]
    return None if func.__name__ == "__setitem__" else target


@functools.cache
def _combined(ours: type[Gathered], theirs: type[Tensor]) -> type[Gathered]:
    """The class of a gathered weight whose parameter is of the subclass `theirs`."""

    def torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if theirs.__torch_function__ is no_torch_function:
            return ours.__torch_function__(func, [ours if kind is cls else kind for kind in types], args, kwargs)
        if ours is Converted:
            with without_interception():
                args, kwargs = _cast_operands(func, args, kwargs)
        types = tuple(theirs if kind is cls else kind for kind in types if kind not in _OURS)
        return theirs.__torch_function__(func, types, args, kwargs)

    intercepts = ours is not Gathered or theirs.__torch_function__ is not no_torch_function
    members: dict[str, object] = {"__torch_function__": classmethod(torch_function)} if intercepts else {}
    return type(theirs.__name__, (ours, theirs), members)


def gathered(whole: Tensor, weight: Weight) -> Gathered:
    """The tensor that stands for `weight` in forward."""
    is_matrix = whole.ndim == 2 and whole.is_cpu and whole.dtype is torch.float32 and whole.numel() >= _LARGE
    cls: type[Gathered] = Gathered
    if weight.compute_dtype is not weight.plan.dtype:
        cls = Converted
    elif weight.inner is not None or (is_matrix and prefers_onednn()):  # a DTensor calls no method of its shard
        cls = Watched
    if weight.inner is None and weight.parameter_class is not nn.Parameter:
        cls = _combined(cls, weight.parameter_class)
    result = alias_as(cls, whole)
    vars(result).update(_weight=weight, _is_param=True)
    return result


def written_in_forward(name: str | None, reason: str = "FSDP cannot follow this kind of write") -> RuntimeError:
    what = "a view of a parameter" if name is None else f"the parameter {name!r}"
    return RuntimeError(
        f"The forward pass writes to {what}, which FSDP has sharded, and {reason}. Use an in-place method of the "
        "weight or of its .data, as in weight.data.clamp_(-1, 1), or write between steps, on every rank."
    )


class _TimesRanks(torch.autograd.Function):
    """Scales a weight's gradient, so that its mean over the ranks of one batch is their sum."""

    @staticmethod
    def forward(ctx: Any, whole: Gathered) -> Tensor:
        assert whole.averaged_over is not None
        ctx.ranks = whole.averaged_over.size
        return Gathered.twin(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.ranks


class Gather(torch.autograd.Function):
    """Forward gives the whole weights. Backward hands their gradients to `reduce`.

    Nothing flows on to the parameters from here: a rank owns part of the gradients of weights that only other ranks
    used, so they cannot arrive through its own graph.
    """

    @staticmethod
    def forward(
        ctx: Any,
        reduce: Callable[[list[tuple[Tensor | None, Node]]], None],
        wholes: list[Gathered],
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.reduce = reduce
        ctx.set_materialize_grads(False)
        return tuple(Gathered.twin(whole) for whole in wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.reduce([(gradient, node) for gradient, (node, _) in zip(gradients, ctx.next_functions)])
        return (None,) * (2 + len(gradients))
