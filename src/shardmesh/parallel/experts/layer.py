"""The caller's side of a layer of experts: sorts its tokens into rows, and is one operation to autograd."""

import inspect
import itertools
import weakref
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from shardmesh._torch.autograd import in_transform
from shardmesh._torch.tensor import hide_from_compiler, version
from shardmesh.comm import Group
from shardmesh.layout import Layout, Shard
from shardmesh.parallel.check import SharedForward
from shardmesh.parallel.experts.adapters import active_adapters
from shardmesh.parallel.experts.exchange import Exchange, Job, Kept
from shardmesh.parallel.experts.share import Settings, Share
from shardmesh.parallel.experts_running import SomeExperts
from shardmesh.parallel.stationary import Host, Weights
from shardmesh.tensor import DTensor, local_of, shard_as, wrap


class _Routes(NamedTuple):
    """Where one call's tokens go. Autograd saves this, so a recomputation's routes replace those of its first run.

    Attributes:
        order: For each row, its place among the [tokens, choices].
        counts: On the CPU, how many rows go to each expert.
    """

    tokens: Tensor
    scores: Tensor
    order: Tensor
    counts: Tensor

    def rows(self) -> tuple[Tensor, Tensor]:
        return self.spread(self.tokens.detach()), self.scores.detach().flatten()[self.order]

    def spread(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self.order // self.scores.shape[1])

    def unsort(self, rows: Tensor) -> Tensor:
        """[tokens, choices, ...]. Summing this repeats bit for bit, which adding rows in place on a GPU would not."""
        return torch.empty_like(rows).index_copy_(0, self.order, rows).unflatten(0, self.scores.shape)


class ExpertLayer:
    """The `Service` of the module `name`, whose part `holder` has `count` experts on the ranks of `group`."""

    def __init__(self, name: str, holder: str, count: int, module: nn.Module, group: Group, host: Host) -> None:
        self._name, self._count, self._module, self._host = name, count, module, host
        self._signature = inspect.signature(type(module.get_submodule(holder)).forward)
        self._stacks = [key for key, _ in module.get_submodule(holder).named_parameters(holder)]
        bounds = [0, *itertools.accumulate(Shard(0).cut(count, group.size)[0])]
        share = Share(module, holder, slice(*bounds[group.rank : group.rank + 2]))
        self._exchange = Exchange(name, group, bounds, share)
        # A graph lasts as long as the memory of its call's counts, which autograd saves. So it is freed with the
        # caller's own graph, and at once by activation checkpointing.
        self._kept: weakref.WeakKeyDictionary[torch.UntypedStorage, Kept | None] = weakref.WeakKeyDictionary()

    def forward(self, job: Job | None, weights: Weights) -> list[Tensor]:
        return self._exchange.forward(job, weights)

    def backward(self, job: Job | None, weights: Weights, wanted: Collection[str]) -> tuple[list[Tensor], Weights]:
        return self._exchange.backward(job, weights, wanted)

    @hide_from_compiler
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        adapters = active_adapters(self._module)
        if adapters is None or in_transform() or len(args) + len(kwargs) != 3:
            return None
        if not all(factor in self._host.parameters for adapter in adapters for factor in adapter.factors):
            return None
        inputs = self._signature.bind(None, *args, **kwargs).args[1:]
        split = SharedForward.of(self._module)
        cut = None if isinstance(split, SomeExperts) else _cut_by_position(inputs)
        if cut is not None:
            inputs = tuple(shard_as(x, Layout(cut.mesh, cut.placements, x.shape), self._name) for x in inputs)
        if len(inputs) != 3 or not _are_routed(*inputs):
            return None
        tokens, chosen, scores = inputs
        device = tokens.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        parts = 1 if cut is None else cut.mesh.size
        settings = Settings(tokens.shape[-1], parts, tokens.dtype, scores.dtype, autocast, tuple(adapters))
        if isinstance(split, SomeExperts):
            return split.run_through(partial(self._run, settings), tokens, chosen, scores)  # type: ignore[arg-type]
        if cut is not None:  # These ranks must all take one path, so a choice of no expert counts for nothing.
            existing = chosen.clamp(0, self._count - 1)
            return wrap(self._run(settings, tokens, existing, scores * (existing == chosen)), cut)  # type: ignore[arg-type]
        results = self._run(settings, tokens.flatten(0, -2), chosen, scores)
        return None if results is None else results.view(tokens.shape)

    def _run(self, settings: Settings, tokens: Tensor, chosen: Tensor, scores: Tensor) -> Tensor | None:
        """None if a token has chosen an expert that does not exist, since only the module knows what that means."""
        experts, order = chosen.flatten().long().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(self._count + 1, device=experts.device))
        routes = _Routes(tokens, scores, order, starts.cpu().diff())
        counts = routes.counts.tolist()
        if sum(counts) != len(order):
            return None
        used = [*self._stacks, *(factor for adapter in settings.adapters for factor in adapter.factors)]
        trained = {name: x for name in used if local_of(x := self._host.parameters[name]).requires_grad}
        needs_graph = torch.is_grad_enabled() and bool(trained or tokens.requires_grad or scores.requires_grad)
        job = Job(settings, counts, routes.rows, list(trained) if needs_graph else None)
        answer = self._host.forward(job)
        if job.error is not None:
            raise job.error
        results = routes.unsort(answer[0]).sum(1, dtype=tokens.dtype)
        if not needs_graph:
            return results
        self._kept[routes.counts.untyped_storage()], job.kept = job.kept, None
        differentiate = partial(self._differentiate, settings, list(trained), self._versions(used))
        return _Experts.apply(differentiate, [results], *routes, *trained.values())

    def _differentiate(
        self, settings: Settings, trained: list[str], versions: dict[str, int], ctx: Any, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"create_graph=True asks for a differentiable gradient through the experts {self._name!r}, which run "
                'on other ranks. For second derivatives, call the axis "dp" in place of "ep".'
            )
        if self._versions(versions) != versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"weight of {self._name!r}. Change it after backward, or change a copy."
            )
        routes = _Routes(*ctx.saved_tensors)
        job = Job(settings, routes.counts.tolist(), routes.rows, gradient=routes.spread(gradient))
        job.kept = self._kept.pop(routes.counts.untyped_storage(), None)
        accumulators = [node for node, _ in ctx.next_functions[len(routes) :]]
        answer = self._host.backward(job, dict(zip(trained, accumulators)))
        if job.error is not None:
            raise job.error
        return routes.unsort(answer[0]).sum(1, dtype=gradient.dtype), routes.unsort(answer[1])

    def _versions(self, names: Collection[str]) -> dict[str, int]:
        return {name: version(local_of(self._host.parameters[name])) for name in names}


class _Experts(torch.autograd.Function):
    """Ties a call's results to its tokens and scores. FSDP hands the parameters their gradients itself."""

    @staticmethod
    def forward(ctx: Any, differentiate: Any, results: list[Tensor], *routes_and_parameters: Tensor) -> Tensor:
        ctx.differentiate = differentiate
        ctx.save_for_backward(*routes_and_parameters[: len(_Routes._fields)])
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.differentiate(ctx, gradient), *[None] * (len(ctx.needs_input_grad) - 4)


def _cut_by_position(inputs: tuple[Any, ...]) -> Layout | None:
    """The tokens' layout, if context parallelism has given each rank some of them."""
    if type(tokens := inputs[0]) is not DTensor or tokens.mesh.names != ("cp",) or not tokens.placements[0].is_shard(0):
        return None
    has_rows = all(isinstance(x, Tensor) and x.ndim == 2 and len(x) == len(tokens) for x in inputs)
    return tokens.sharding if has_rows else None


def _are_routed(tokens: Any, chosen: Any, scores: Any) -> bool:
    """Whether these are plain tensors with a row of choices, and one of scores, for each token."""
    if not all(type(x) is Tensor and x.layout is torch.strided and not x.is_nested for x in (tokens, chosen, scores)):
        return False
    if any(unpack_dual(x).tangent is not None for x in (tokens, scores)):  # Tangents would not travel.
        return False
    has_rows = tokens.ndim > 1 and chosen.ndim == 2 and len(chosen) == tokens.shape[:-1].numel()
    return has_rows and chosen.shape == scores.shape and tokens.is_floating_point() and scores.is_floating_point()
