"""What FSDP and expert parallelism agree on, for modules whose weights stay on their ranks while their inputs travel.

FSDP stores such a module's weights like any others, so that every other use of them gathers them as usual. It only
leaves the module's call to a `Service`. A rank asks for a call through its `Host`, and in the round that has this
request all ranks run the service, including those that asked for nothing. See Note [Rounds] in fsdp/rounds.py.

Weights go by their names within the module.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.autograd.graph import Node

from shardmesh.comm import Group
from shardmesh.layout import Shard

Job = TypeVar("Job", contravariant=True)
Weights = Mapping[str, Tensor]


class Service(Protocol[Job]):
    """Runs one module with the other ranks of its axis.

    `forward` and `backward` run in a round, perhaps on another thread, and must not raise. `job` is what this rank
    has asked for, if anything. `weights` has this rank's share of those that stay, and the others whole.
    """

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The module's result, or None if this call needs whole weights."""

    def forward(self, job: Job | None, weights: Weights) -> list[Tensor]:
        """The tensors that answer `job`."""

    def backward(self, job: Job | None, weights: Weights, wanted: Collection[str]) -> tuple[list[Tensor], Weights]:
        """The same, and the `wanted` weights' gradients from all the jobs of the axis. Missing ones are zero."""


class Host(Protocol):
    """FSDP's side. Each method waits for its round, and returns the tensors that answer `job`."""

    parameters: Mapping[str, Tensor]

    def forward(self, job: object) -> list[Tensor]: ...

    def backward(self, job: object, accumulators: Mapping[str, Node]) -> list[Tensor]:
        """`accumulators` has the autograd node of each trained parameter that the call used."""


@dataclass(frozen=True)
class Stationary:
    """The plan for one such module.

    Attributes:
        shards: How `axis` divides the rows of each weight that stays.
        service: Makes the module's service, given a group of the axis's ranks that nothing else uses.
    """

    axis: str
    shards: Mapping[str, Shard]
    service: Callable[[nn.Module, Group, Host], Service[Any]]
