"""One rank's share of a layer's experts, computing on the tokens that have come to it."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardmesh._torch.grouped import fast_products
from shardmesh._torch.tensor import storage_id
from shardmesh.parallel.experts.adapters import Adapter, apply_adapters
from shardmesh.parallel.experts_running import Copier
from shardmesh.parallel.stationary import Weights


class Settings(NamedTuple):
    """What decides a call's result beside its tensors. The caller's count, wherever the experts run.

    Attributes:
        parts: How many ranks have divided these tokens' sequences. FSDP takes the mean of their gradients.
    """

    width: int
    parts: int
    token_dtype: torch.dtype
    score_dtype: torch.dtype
    autocast: torch.dtype | None
    adapters: tuple[Adapter, ...]

    def to_json(self) -> list[Any]:
        dtypes = (self.token_dtype, self.score_dtype, self.autocast)
        return [
            self.width,
            self.parts,
            *(dtype and str(dtype).removeprefix("torch.") for dtype in dtypes),
            self.adapters,
        ]

    @classmethod
    def from_json(cls, values: list[Any]) -> "Settings":
        width, parts, *names, adapters = values
        token_dtype, score_dtype, autocast = (name and vars(torch)[name] for name in names)
        return cls(width, parts, token_dtype, score_dtype, autocast, tuple(Adapter(*adapter) for adapter in adapters))


class _SavedWeight(NamedTuple):
    """What a graph keeps in place of a weight, or of a view of one."""

    name: str
    size: torch.Size
    stride: tuple[int, ...]
    offset: int  # from the weight's own


@dataclass
class Graph:
    """What backward needs of one computation. It holds no weight, since those may be gathered or cast for each round.

    Attributes:
        inputs: The tokens and their scores.
        leaves: For each trained weight, a tensor without memory that gets its gradient.
        weights: Those of the round that is running.
    """

    inputs: tuple[Tensor, Tensor]
    leaves: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    results: Tensor | None = None

    def differentiate(
        self, gradient: Tensor, weights: Weights, wanted: Collection[str]
    ) -> tuple[list[Tensor], Weights]:
        """The gradients of the inputs, and of those `wanted` weights that have one."""
        names = [name for name in wanted if name in self.leaves]
        found: Any = [None] * len(self.inputs)
        if self.results is not None:
            self.weights.update(weights)
            inputs = [*self.inputs, *(self.leaves[name] for name in names)]
            # A GPU's autograd thread may be busy with this rank's own backward.
            with torch.autograd.set_multithreading_enabled(False), torch.autocast(gradient.device.type, enabled=False):
                found = torch.autograd.grad(self.results, inputs, gradient, allow_unused=True)
        of_inputs = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(self.inputs, found)]
        return of_inputs, {name: grad for name, grad in zip(names, found[len(self.inputs) :]) if grad is not None}


class Share:
    """The `experts` of `module` that this rank runs. They lie in its part `holder`."""

    def __init__(self, module: nn.Module, holder: str, experts: slice) -> None:
        self.experts = experts
        self._holder = holder
        self._copier = Copier(module)

    def run(self, settings: Settings, tokens: Tensor, chosen: Tensor, scores: Tensor, weights: Weights) -> Tensor:
        """A row of results for each token, which has chosen one expert."""
        if not len(tokens):
            return torch.empty_like(tokens)
        copy = self._copier.with_weights(weights, self.experts.stop - self.experts.start, self._holder)
        apply_adapters(copy, settings.adapters, self.experts)
        autocast = torch.autocast(tokens.device.type, settings.autocast, settings.autocast is not None, False)
        with autocast, fast_products(tokens.device):
            results = copy.get_submodule(self._holder).forward(tokens, chosen[:, None], scores[:, None])
        return results.reshape(tokens.shape).to(tokens.dtype)

    def record(
        self, settings: Settings, tokens: Tensor, chosen: Tensor, scores: Tensor, weights: Weights, trained: list[str]
    ) -> tuple[Tensor, Graph]:
        """As `run`, with the graph that leads to the `trained` weights."""
        graph, tracked = Graph((tokens.detach().requires_grad_(), scores.detach().requires_grad_())), dict(weights)
        with torch.enable_grad(), _without_saving(weights, graph.weights):
            for name in trained:
                graph.leaves[name] = weights[name].new_empty(()).expand_as(weights[name]).requires_grad_()
                tracked[name] = _Tracked.apply(graph.leaves[name], [weights[name]])
            results = self.run(settings, graph.inputs[0], chosen, graph.inputs[1], tracked)
        graph.results = results if results.requires_grad else None
        return results.detach(), graph


class _Tracked(torch.autograd.Function):
    """A weight whose gradient goes to `leaf`. As a leaf itself, it would live as long as the graph."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, weight: list[Tensor]) -> Tensor:
        return weight[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@contextlib.contextmanager
def _without_saving(weights: Weights, later: Weights) -> Iterator[None]:
    """Autograd saves no weight in here, and finds it in `later` when it needs it. Outer hooks see nothing."""
    places = {name: (storage_id(x), x.dtype, int(x.storage_offset()), x.numel()) for name, x in weights.items()}

    def pack(x: Tensor) -> Tensor | _SavedWeight:
        for name, (storage, dtype, start, length) in places.items():
            if (
                storage_id(x) == storage
                and x.dtype is dtype
                and 0 <= (offset := int(x.storage_offset()) - start) < length
            ):
                return _SavedWeight(name, x.size(), x.stride(), offset)
        return x.detach()

    def unpack(saved: Tensor | _SavedWeight) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        weight = later[saved.name]
        return weight.as_strided(saved.size, saved.stride, weight.storage_offset() + saved.offset)

    with saved_tensors_hooks(pack, unpack):
        yield
