"""Joining and leaving a job."""

import atexit
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardmesh.comm import registry
from shardmesh.comm.calls import Call, name_ranks
from shardmesh.comm.channel import channels
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.group import Group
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
    describe; with neither, it is a world of one. `rank` and `size` override the environment.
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
    rank, size = _position(rank, size)
    if (
        joined is not None
        and joined._channel.pid != os.getpid()
        and (joined.rank, joined.size) == (rank, size) != (0, 1)
    ):
        return joined  # A fork of a rank, such as a DataLoader worker, would wait in vain to join a second time.
    return join(_store(rank, size, config), rank, size, backend, config)


def join(store: dist.Store, rank: int, size: int, backend: str | None, config: CommunicationConfig) -> Group:
    if torch.cuda.device_count() > 1 and not torch.cuda.is_initialized():
        device()  # So that "cuda" means this rank's own GPU, unless the program has chosen already.
    return enter(connect(store, rank, size, backend, config))


def world() -> Group:
    """The group of all ranks."""
    if (group := _world.get()) is None:
        raise RuntimeError("this rank has not joined a job: call shardmesh.init() first")
    return group


def device() -> torch.device:
    """The device that this rank should compute on: its GPU, chosen by LOCAL_RANK and made current, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (local_rank := _integer("LOCAL_RANK")) is not None:
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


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
    for channel in leaving if drain else ():  # All first, since a function in one group's order may use another.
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
    # A launcher's store outlives restarts, and a job may join more than once: neither may see old keys.
    prefix = f"shardmesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/{store.add(f'{prefix}/joins/{rank}', 1)}"
    rounds = itertools.count()

    def exchange(value: Any) -> list[Any]:
        step = next(rounds)
        keys = [f"{key}/exchange/{step}/{peer}" for peer in range(size)]
        store.set(keys[rank], json.dumps(value))
        start = time.monotonic()
        while not store.check(keys):  # Polling lets Ctrl-C through, which the store's own wait does not.
            waited = time.monotonic() - start
            if waited > config.timeout and (missing := [r for r in range(size) if not store.check([keys[r]])]):
                message = f"{name_ranks(missing)} did not join the job of {size} ranks within {config.timeout:g} s"
                raise CommunicationTimeoutError(message, timeout=config.timeout, missing=missing, rank=rank)
            time.sleep(min(waited / 8, 0.05))
        return [json.loads(item) for item in store.multi_get(keys)]

    group = Group(Members(name, rank, tuple(ranks or range(size)), config, key, store, exchange), backend)
    group._channel.guard(group._channel.host.barrier, Call("init"))  # The store's owner stays until all have read it.
    return group


def _position(rank: int | None, size: int | None) -> tuple[int, int]:
    size = _integer("WORLD_SIZE") if size is None else size
    if rank is None and size != 1:
        rank = _integer("RANK")
    if size in (None, 1) and rank in (None, 0):
        return 0, 1
    if rank is None or size is None:
        raise ValueError("a job needs both RANK and WORLD_SIZE: start it with torchrun, or pass rank= and size=")
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} does not fit a job of size {size}: ranks are 0 to size - 1")
    return rank, size


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable)
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {variable} must be an integer, not {text!r}") from None


def _store(rank: int, size: int, config: CommunicationConfig) -> dist.Store:
    if size == 1:
        return dist.HashStore()
    address, port = os.environ.get("MASTER_ADDR"), _integer("MASTER_PORT")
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
