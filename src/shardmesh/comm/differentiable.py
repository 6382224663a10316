"""The gradients of collectives. The loss of the job is the sum of the ranks' losses.

A collective on a tensor that requires grad runs as any other does. Its result then gets an autograd node, whose
backward is another collective, and so can be differentiated in turn.

Note [Ranks must build the same graph]
A rank that skipped a backward would leave the others waiting, or pair theirs with its next one of the same shape.
So ranks compare a header before the forward, which says what requires grad, and one before the backward, which has
the number of its forward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardmesh._torch.autograd import backdate, is_view_of_leaf, outside_transforms
from shardmesh._torch.tensor import hide_from_compiler, is_symbolic_zero
from shardmesh.comm import plans
from shardmesh.comm.calls import SAME_GRAPH, WITH_GRAD, Call, ReduceOp
from shardmesh.comm.channel import Channel, by_value
from shardmesh.comm.handle import Handle
from shardmesh.comm.packing import check_tensors
from shardmesh.comm.plans import CollectivePlan, Sizes
from shardmesh.errors import CommunicationError, RankMismatchError

T = TypeVar("T")
Run = Callable[..., Tensor]
"""`run(build, x, *arguments)` makes the collective that `build` plans, differentiably."""


@dataclass(frozen=True)
class Backward:
    """From the gradient of a result, and from the input if it `needs_input`, `function` gives the input's gradient."""

    function: Callable[..., Tensor]
    needs_input: bool = False


# For each collective: its arguments, and the backward that they call for.


def _broadcast(run: Run, channel: Channel, shape: torch.Size, root: int) -> Backward:
    def backward(grad: Tensor) -> Tensor:
        total = run(plans.all_reduce, grad, ReduceOp.SUM)
        return total if channel.members.rank == root else total.masked_fill(total.new_ones((), dtype=torch.bool), 0)

    return Backward(backward)


def _all_gather(run: Run, channel: Channel, shape: torch.Size, dim: int, sizes: Sizes | None) -> Backward:
    return Backward(lambda grad: run(plans.reduce_scatter, grad, ReduceOp.SUM, dim, (sizes,)))


def _all_reduce(run: Run, channel: Channel, shape: torch.Size, op: str) -> Backward:
    return _reduction(run, channel, ReduceOp(op), lambda grad: run(plans.all_reduce, grad, ReduceOp.SUM))


def _reduce_scatter(run: Run, channel: Channel, shape: torch.Size, op: str, dim: int, sizes: Sizes | None) -> Backward:
    sizes = sizes or plans.even_sizes(shape[dim] if shape else 1, channel.members.size)
    return _reduction(run, channel, ReduceOp(op), lambda grad: run(plans.all_gather, grad, dim, (sizes,)))


def _reduction(run: Run, channel: Channel, op: ReduceOp, whole: Callable[[Tensor], Tensor]) -> Backward:
    """`whole` gives the gradient of the whole reduced tensor. That is multiplied by its slope in this rank's input."""
    rank, size = channel.members.rank, channel.members.size

    def of_product(grad: Tensor, x: Tensor) -> Tensor:
        factors = run(plans.all_gather, x[None], 0, None)
        return whole(grad) * torch.cat([factors[:rank], factors[rank + 1 :]]).prod(0).conj()

    def of_extreme(grad: Tensor, x: Tensor) -> Tensor:
        """Ranks that tie share the gradient equally, as in `torch.amax`."""
        wins = x == run(plans.all_reduce, x.detach(), op)
        return whole(grad) / run(plans.all_reduce, wins.int(), ReduceOp.SUM) * wins

    if op is ReduceOp.SUM:
        return Backward(whole)
    if op is ReduceOp.AVG:
        return Backward(lambda grad: whole(grad) / size)
    return Backward(of_product if op is ReduceOp.PRODUCT else of_extreme, needs_input=True)


def all_to_all_backward(
    exchange: Callable[..., Tensor],
    size: int,
    shape: torch.Size,
    dims: Sequence[int],
    sent: Sizes | None,
    received: Sizes | None,
) -> Backward:
    """Every part goes back where it came from. `exchange` is the group's `all_to_all`."""
    split_dim, concat_dim = dims
    sent = sent or plans.even_sizes(shape[split_dim] if shape else 1, size)

    def backward(grad: Tensor) -> Tensor:
        lengths = received
        if split_dim == concat_dim:  # All ranks ask, since only some may have been told these lengths.
            lengths = tuple(exchange(torch.tensor(sent, device="cpu")).tolist())
        return exchange(grad, concat_dim, split_dim, split_sizes=lengths, concat_sizes=sent)

    return Backward(backward)


_RULES: dict[Callable[..., CollectivePlan], Callable[..., Backward]] = {
    plans.broadcast: _broadcast,
    plans.all_gather: _all_gather,
    plans.all_reduce: _all_reduce,
    plans.reduce_scatter: _reduce_scatter,
}


def needs_gradient(x: object) -> bool:
    """Whether autograd is watching this tensor, or any in this list."""
    if isinstance(x, list | tuple):
        return any(map(needs_gradient, x))
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def collective(
    channel: Channel,
    build: Callable[..., CollectivePlan],
    x: Any,
    out: Any,
    label: str,
    async_op: bool,
    *arguments: Any,
) -> Any:
    """`Channel.collective`, with autograd."""
    if build not in _RULES or not needs_gradient(x):
        return channel.collective(build, x, out, label, async_op, *arguments)
    inputs, name, arguments = check_tensors(x), build.__name__, tuple(map(by_value, arguments))
    call = partial(channel.collective, build, x, out, label, async_op, *arguments)
    channel.plan(build, inputs, label, *arguments)  # Bad arguments raise before anything has happened.
    if out is x and build in (plans.broadcast, plans.all_reduce):
        for tensor in inputs:
            if not tensor.is_leaf and not is_view_of_leaf(tensor):
                _Overwritten.apply(tensor, name)
        return call()
    refuse_out(out, name)

    def run(build: Callable[..., CollectivePlan], x: Tensor, *arguments: object) -> Tensor:
        return collective(channel, build, x, None, backward_label(name, label), False, *arguments)

    backwards = []
    for index, tensor in enumerate(inputs):
        own = list(arguments)
        if build in (plans.all_gather, plans.reduce_scatter) and own[-1] is not None:
            own[-1] = own[-1][index]  # Each tensor has its own sizes.
        backwards.append(_RULES[build](run, channel, tensor.shape, *own))
    return record(channel, name, label, inputs, backwards, call, async_op)


def all_gather_list(channel: Channel, x: Tensor, label: str, async_op: bool, call: Callable[[], Any]) -> Any:
    """Records the `call` that gathers tensors of any shapes, as an all-gather of flat ones."""
    shapes: list[torch.Size] = []

    def join(parts: list[Tensor]) -> Tensor:
        shapes.extend(part.shape for part in parts)
        return torch.cat([part.flatten() for part in parts])

    def split(whole: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(whole.split(counts()), shapes)]

    def counts() -> list[int]:
        return [shape.numel() for shape in shapes]

    def backward(grad: Tensor) -> Tensor:
        arguments = ReduceOp.SUM, 0, (tuple(counts()),)
        return collective(channel, plans.reduce_scatter, grad, None, backward_label(name, label), False, *arguments)

    name = "all_gather_list"
    return then(record(channel, name, label, [x], [Backward(backward)], lambda: then(call(), join), async_op), split)


def backward_label(name: str, label: str) -> str:
    return f"backward of {label or name}"


def refuse_out(out: object, name: str) -> None:
    if out is not None:
        raise ValueError(
            f"{name} cannot differentiate through out=, and its input requires grad. "
            "Drop out= to get a gradient, or pass x.detach() to go without."
        )


@hide_from_compiler
def record(
    channel: Channel,
    name: str,
    label: str,
    inputs: Sequence[Tensor],
    backwards: Sequence[Backward],
    call: Callable[[], Any],
    async_op: bool,
) -> Any:
    """Makes a `call` that gives a result for each input, or a handle to them, and records them for autograd."""
    which = "" if len(inputs) == 1 else f" at {[i for i, x in enumerate(inputs) if x.requires_grad]}"
    channel.check(channel.header(name, f"{WITH_GRAD}{which}", label), async_op)
    number = next(channel.forward_numbers)
    with outside_transforms():
        aliases = [x.view_as(x) if x.requires_grad else None for x in inputs]

    def attach(results: Any) -> Any:
        outputs = [results] if isinstance(results, Tensor) else list(results)
        with outside_transforms():
            for index, (x, backward) in enumerate(zip(aliases, backwards)):
                if x is not None:
                    header = Call(f"backward of {name}", f"{WITH_GRAD} (call {number}, tensor {index})", label=label)
                    outputs[index] = _Collective.apply(x, [outputs[index]], backward, channel, header)
                    backdate(outputs[index], x)  # Backward keeps to the order of the calls, however ranks wait.
        return outputs[0] if isinstance(results, Tensor) else outputs

    return then(call(), attach)


def then(result: Any, finish: Callable[[Any], T]) -> T | Handle[T]:
    """`finish(result)`, or for a handle, one that gives that."""
    return _Mapped(result, finish) if isinstance(result, Handle) else finish(result)


class _Collective(torch.autograd.Function):
    """Makes a collective's result a function of its input. The result comes in a list, hidden from autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, result: list[Tensor], backward: Backward, channel: Channel, header: Call
    ) -> Tensor:
        ctx.shape, ctx.function, ctx.channel, ctx.header = x.shape, backward.function, channel, header
        if backward.needs_input:
            ctx.save_for_backward(x)
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        try:
            ctx.channel.check(ctx.header)
        except CommunicationError as error:
            if not isinstance(error, RankMismatchError):  # That one says so itself.
                error.add_note(f"This rank was in the {ctx.header.name}. {SAME_GRAPH}")
            raise
        grad = torch.zeros_like(grad) if is_symbolic_zero(grad) else grad.to_dense()
        return ctx.function(grad, *saved).reshape(ctx.shape), None, None, None, None


class _Overwritten(torch.autograd.Function):
    """Marks a tensor that a collective writes in place, whose history no longer leads to its values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.name = name
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(f"{ctx.name}_ is not differentiable: in its place, write x = group.{ctx.name}(x)")


class _Mapped(Handle[T]):
    """Another handle, whose result goes through `finish` when it is first asked for."""

    def __init__(self, inner: Handle[Any], finish: Callable[[Any], T]) -> None:
        super().__init__()
        self._inner = inner
        self._result = cache(lambda: finish(inner.wait()))

    def done(self) -> bool:
        return self._inner.done()

    def wait(self) -> T:
        self._inner.wait()  # On a GPU, this orders each stream that waits.
        with torch.inference_mode(False), torch.enable_grad():  # The mode in which the call was made.
            return self._result()

    def try_wait(self, timeout: float) -> bool:
        return self._inner.try_wait(timeout)

    def add_done_callback(self, callback: Callable[[Handle[T]], object]) -> None:
        self._inner.add_done_callback(lambda _: callback(self))
