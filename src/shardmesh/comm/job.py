"""Joining and leaving a job."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from shardmesh._torch.cuda import when_cuda_starts
from shardmesh.comm import environment, registry
from shardmesh.comm.calls import Call
from shardmesh.comm.channel import channels
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.group import Group
from shardmesh.comm.rendezvous import Rendezvous
from shardmesh.comm.runtime import RankLocal
from shardmesh.comm.transports.base import Members
from shardmesh.errors import CommunicationError, CommunicationTimeoutError

_world: RankLocal[Group | None] = RankLocal(lambda: None)


def init(
    backend: str | None = None,
    config: CommunicationConfig | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
) -> Group:
    """Joins the job, and returns its world group. A rank that has joined already gets the same group again.

    The job is that of an initialised `torch.distributed`, or the one that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT
    describe, or the tasks of `srun`; failing those, it is a world of one. `rank` and `size` override the environment.
    """
    backend = registry.resolve(backend)
    if (joined := _world.get()) is not None and not joined.closed:
        asked = {"backend": backend, "config": config, "rank": rank, "size": size}
        for name, value in asked.items():
            if value is not None and value != getattr(joined, name):
                raise RuntimeError(
                    f"this rank has joined with {name}={getattr(joined, name)!r}, not {value!r}: call shutdown() first"
                )
        return joined
    config = check_config(config)
    if dist.is_initialized() and rank in (None, dist.get_rank()) and size in (None, dist.get_world_size()):
        assert dist.group.WORLD is not None
        return enter(
            connect(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size(), backend, config)
        )
    rank, size = environment.position(rank, size)
    if (
        joined is not None
        and joined._channel.pid != os.getpid()
        and (joined.rank, joined.size) == (rank, size) != (0, 1)
    ):
        return joined  # A fork of a rank, such as a DataLoader worker, would wait in vain to join a second time.
    return join(_store(rank, size, config), rank, size, backend, config)


def join(store: dist.Store, rank: int, size: int, backend: str | None, config: CommunicationConfig) -> Group:
    # "cuda" should mean this rank's own GPU, unless the program has chosen already. A job on CPUs never starts CUDA.
    if torch.cuda.device_count() > 1 and not torch.cuda.is_initialized():
        when_cuda_starts(_select_gpu)
    return enter(connect(store, rank, size, backend, config))


def world() -> Group:
    """The group of all ranks."""
    if (group := _world.get()) is None:
        raise RuntimeError("this rank has not joined a job: call shardmesh.init() first")
    return group


def device() -> torch.device:
    """The device that this rank should compute on: its GPU, chosen by local rank and made current, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    _select_gpu()
    return torch.device("cuda", torch.cuda.current_device())


def _select_gpu() -> None:
    if (local_rank := environment.local_rank()) is not None:
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


before_shutdown: list[Callable[[], None]] = []
"""Functions that finish a rank's work in the background, and raise if that has failed."""


def shutdown() -> None:
    """Leaves the job, closing every group of this rank. Shutting down twice is harmless."""
    try:
        for finish in before_shutdown:
            finish()
    finally:
        leave(drain=True)


def enter(group: Group) -> Group:
    _world.set(group)
    return group


def leave(*, drain: bool) -> None:
    leaving = [channel for channel in channels.get() if not (drain and channel.outlives_shutdown)]
    if drain:
        for channel in leaving:  # All first, since a function in one group's order may use another.
            channel.drain()
    for channel in leaving:
        channel.close()
    _world.set(None)


atexit.register(leave, drain=False)


def check_config(config: CommunicationConfig | None) -> CommunicationConfig:
    if not isinstance(config, CommunicationConfig | None):
        raise TypeError(f"config must be a CommunicationConfig, not {type(config).__name__}")
    return config or CommunicationConfig()


def connect(
    store: dist.Store,
    rank: int,
    size: int,
    backend: str | None,
    config: CommunicationConfig,
    name: str = "world",
    ranks: Sequence[int] = (),
) -> Group:
    """The group of the `size` ranks that call this with the same store. `ranks` are theirs in the world."""
    meeting = Rendezvous(store, rank, size, config.timeout)
    members = Members(name, rank, tuple(ranks or range(size)), config, meeting.key, store, meeting.exchange)
    group = Group(members, backend)
    group._channel.close_on_error(
        group._channel.host.barrier, Call("init")
    )  # The store's owner stays until all have read it.
    return group


def _store(rank: int, size: int, config: CommunicationConfig) -> dist.Store:
    if size == 1:
        return dist.HashStore()
    address, port = os.environ.get("MASTER_ADDR"), environment.integer("MASTER_PORT")
    if not address or port is None:
        raise ValueError(
            f"a job of {size} ranks needs MASTER_ADDR and MASTER_PORT: set them, or start it with torchrun"
        )
    try:
        return dist.TCPStore(
            address,
            port,
            is_master=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=min(config.timeout, 1e6)),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistError as error:
        message = f"rank {rank} could not meet the job at {address}:{port}, where rank 0 listens: {error}"
        if "timed out" in str(error):
            raise CommunicationTimeoutError(message, timeout=config.timeout, missing=[0], rank=rank) from None
        raise CommunicationError(message, rank=rank) from None
