"""Checks that sharding a model leaves its training unchanged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh._torch.autograd import BatchNorm
from shardmesh.comm import Group, spawn
from shardmesh.layout import DeviceMesh
from shardmesh.tensor import DTensor, histories_of, shard_as

__all__ = ["assert_parity"]

Shape = Mapping[str, int] | Sequence[int] | int

# float64 is no tighter because many models normalise in float32 whatever their dtype.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A gradient that is zero on paper, such as a key bias's, is rounding noise at the scale of the other gradients.
_NOISE = 1e-2


def assert_parity(
    build: Callable[[], nn.Module],
    shard: Callable[[nn.Module, DeviceMesh], nn.Module | None],
    loss: Callable[[nn.Module, int], Tensor],
    mesh: Shape,
    *,
    steps: int = 2,
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
    tolerance: float | None = None,
    backend: str | None = "simulated",
) -> None:
    """Trains a model sharded and in one process, and raises AssertionError at the first value that differs.

    It starts its own ranks. Each compares its losses, raw gradients and weights with those of one process that runs
    every data-parallel rank's batch and averages the losses. Dropout is switched off.

    Args:
        build: Makes the plain model. The random state is the same for each call.
        shard: Takes such a model and the mesh, and shards it. It may return a wrapper.
        loss: Takes a model and the number of a batch, and returns the loss. The random state is seeded with that
            number, so the batch may simply be drawn. Ranks get different numbers, except along an axis that is named
            "tp", or over which something other than FSDP has distributed the weights.
        mesh: The mesh's shape, as in `{"dp": 2, "tp": 2}`.
        optimizer: Makes an optimizer from parameters. The default is SGD.
        tolerance: The error allowed, relative to a tensor's largest element. The default follows from the dtype;
            under mixed precision give one for the dtype of the computation, such as 0.1 for bfloat16.
        backend: "simulated" runs the ranks as threads; any other, or None, as processes.
    """
    __tracebackhide__ = True
    sizes = list(mesh.values()) if isinstance(mesh, Mapping) else [mesh] if isinstance(mesh, int) else list(mesh)
    if not sizes or min(sizes) < 1:
        raise ValueError(f"assert_parity starts the ranks itself, so it needs every size of the mesh; got {mesh}.")
    if steps < 1:
        raise ValueError(f"assert_parity needs at least one step, not {steps}.")
    trial = _Trial(build, shard, loss, mesh, steps, optimizer or _sgd, tolerance)
    if difference := spawn(trial.run, torch.Size(sizes).numel(), backend=backend)[0]:
        raise AssertionError(difference)


def _sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-3)


class _Differs(Exception):
    """Raised on every rank at once."""


class _Trial(NamedTuple):
    build: Callable[[], nn.Module]
    shard: Callable[[nn.Module, DeviceMesh], nn.Module | None]
    loss: Callable[[nn.Module, int], Tensor]
    shape: Shape
    steps: int
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    tolerance: float | None

    def run(self, world: Group) -> str | None:
        mesh = DeviceMesh(self.shape)
        try:
            with torch.enable_grad():
                self._train(world, mesh)
        except _Differs as difference:
            return f"On {mesh}, {difference}"
        return None

    def _train(self, world: Group, mesh: DeviceMesh) -> None:
        reference = self._model() if world.rank == 0 else nn.Module()  # one copy is enough, and the others are sent it
        model = self._model()
        sharded = self.shard(model, mesh)
        model = _without_dropout(sharded if isinstance(sharded, nn.Module) else model)
        judge = _Judge(world, model, reference, self.tolerance)
        optimizers = [self.optimizer(each.parameters()) for each in (model, reference)[: 1 + (world.rank == 0)]]
        data = _data_group(model, mesh)
        judge.compare_weights("before training")
        for step in range(self.steps):
            when, first = f"in step {step + 1}", step * data.size
            expected = [self._backward(reference, first + at, data.size) for at in range(data.size * (world.rank == 0))]
            actual = self._backward(model, first + data.rank, 1)
            judge.compare_loss(when, actual, world.broadcast_object(expected)[data.rank])
            judge.compare_gradients(when)
            for each in optimizers:
                each.step()
                each.zero_grad()
            judge.compare_weights(f"after step {step + 1}")

    def _model(self) -> nn.Module:
        torch.manual_seed(0)
        return _without_dropout(self.build())

    def _backward(self, model: nn.Module, batch: int, share: int) -> Tensor:
        torch.manual_seed(batch)
        loss = self.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(f"assert_parity's loss function must return a tensor of one element, not {loss!r}.")
        (loss / share).backward()
        return _whole(loss)


class _Judge:
    """Compares each rank's values with the reference, which only the first rank has."""

    def __init__(self, world: Group, model: nn.Module, reference: nn.Module, tolerance: float | None) -> None:
        self._world, self._tolerance = world, tolerance
        self._ours, self._theirs = dict(model.named_parameters()), dict(reference.named_parameters())
        self._names = world.broadcast_object(list(self._theirs))
        self._before: dict[str, Tensor] = {}
        strays = sorted(self._ours.keys() ^ set(self._names))
        self._verdict("after sharding", "the parameter", [(name, "is in only one of the models") for name in strays])

    def compare_loss(self, when: str, actual: Tensor, expected: Tensor) -> None:
        # A loss may be a small difference of large terms.
        problem = self._problem(actual.reshape(()), expected.reshape(()), _NOISE)
        self._verdict(when, "the loss", [("", problem)] if problem else [])

    def compare_gradients(self, when: str) -> None:
        largest = [_largest(p.grad.to_dense()) for p in self._theirs.values() if p.grad is not None]
        floor = _NOISE * self._world.broadcast_object(max(largest, default=0.0))
        problems = []
        for name in reversed(self._names):  # a fault spreads towards the input, so the last layer is nearest to it
            ours, theirs = self._ours[name], self._theirs.get(name)
            expected = self._sent(None if theirs is None else theirs.grad)
            actual = None if ours.grad is None else _whole(ours.grad)
            if actual is not None and expected is not None:
                problem = self._problem(actual, expected, floor)
                if theirs is not None and not problem:  # or Adam would magnify rounding into a difference of weights
                    theirs.grad = actual.to(theirs, copy=True)
            else:
                problem = "" if actual is expected else f"is None only {'here' if actual is None else 'in one process'}"
            problems += [(name, problem)] if problem else []
        self._verdict(when, "the gradient of", problems)

    def compare_weights(self, when: str) -> None:
        problems = []
        for name in self._names:
            ours, theirs = _whole(self._ours[name]), self._theirs.get(name)
            expected = self._sent(theirs)
            # Judged against the size of the update, which is far smaller than the weight.
            before = self._before.get(name, expected)
            rounding = 8 * torch.finfo(expected.dtype).eps * _largest(expected) if expected.is_floating_point() else 0
            problem = self._problem(
                ours, expected, 0, self._world.broadcast_object(_largest(expected, before)), rounding
            )
            problems += [(name, problem)] if problem else []
            if theirs is not None and not problem:
                theirs.data.copy_(ours)
                self._before[name] = ours.clone()
        self._verdict(when, "the weight", problems)

    def _sent(self, tensor: Tensor | None) -> Any:
        return self._world.broadcast_object(None if tensor is None else _whole(tensor))

    def _problem(
        self, actual: Tensor, expected: Tensor, floor: float, scale: float | None = None, rounding: float = 0
    ) -> str:
        if actual.shape != expected.shape:
            return f"has shape {list(actual.shape)}, against {list(expected.shape)}"
        if not expected.isfinite().all():
            return "is not finite even in one process, so nothing can be compared. Lower the learning rate or inputs"
        tolerance = _TOLERANCES.get(expected.real.dtype, 0) if self._tolerance is None else self._tolerance
        allowed = tolerance * max(_largest(expected) if scale is None else scale, floor) + rounding
        if (error := _largest(actual, expected)) <= allowed:
            return ""
        if expected.ndim == 0:
            return f"is {actual.item():.6g}, against {expected.item():.6g}"
        ratio = _largest(actual) / (_largest(expected) or torch.nan)
        if _largest(actual, ratio * expected) <= allowed * ratio:
            return f"is {ratio:.3g} times what one process has"
        return f"is off by up to {error:.3g}, where one process has up to {_largest(expected):.3g}"

    def _verdict(self, when: str, what: str, problems: list[tuple[str, str]]) -> None:
        for rank, found in enumerate(self._world.all_gather_object(problems)):
            if found:
                (name, problem), others = found[0], [name for name, _ in found[1:]]
                message = f"{when}, {what}{f' {name!r}' if name else ''} on rank {rank} {problem}."
                listed = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
                raise _Differs(message + (f"\n{len(others)} more differ: {listed}" if others else ""))


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # `full_tensor` would refuse ranks that have drifted, and here we say where.
        return shard_as(tensor, tensor.sharding.replicated, "assert_parity").to("cpu", copy=True)
    return tensor.to_dense().cpu()


def _largest(tensor: Tensor, minus: Tensor | None = None) -> float:
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return float((wide if minus is None else wide - minus.to(wide)).abs().max()) if tensor.numel() else 0.0


def _without_dropout(model: nn.Module) -> nn.Module:
    """Evaluation mode reaches dropout however it is spelled. Two kinds of layer need training mode for more."""
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
        module.training = isinstance(module, BatchNorm | nn.RNNBase)
    return model


def _data_group(model: nn.Module, mesh: DeviceMesh) -> Group:
    """The ranks that get other batches than this one."""
    alike = {axis for axis, name in enumerate(mesh.names) if name not in mesh.data_axes}
    parameters: list[Tensor] = list(model.parameters())
    histories = histories_of(parameters)
    data = {rank for history in histories if history.data_mesh for rank in history.data_mesh.ranks}
    for other in {parameter.mesh for parameter in parameters if isinstance(parameter, DTensor)}:
        own = [axis for axis in range(other.ndim) if not data.issuperset(other.group(axis).ranks)]
        ranks = set(other.group(*own).ranks) if own else set()
        alike.update(axis for axis in range(mesh.ndim) if ranks.issuperset(mesh.group(axis).ranks))
    axes = [axis for axis in range(mesh.ndim) if axis not in alike]
    return mesh.group(*axes) if axes else mesh.group().split([[rank] for rank in range(mesh.size)])
