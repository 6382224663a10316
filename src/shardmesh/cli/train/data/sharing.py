"""Preparing the data once on each host, while the other ranks wait."""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch

import shardmesh as sm
from shardmesh.comm.agreement import all_gather_json, together

T = TypeVar("T")


def once_per_host(world: sm.Group, work: Callable[[], T]) -> T:
    """The first rank of each host runs `work`, and its neighbours get the result, which is JSON. All raise, or none.

    Tokenising may outlast the group's timeout, and one host may have a cache that another lacks. So `work` runs on a
    thread, and the ranks keep asking each other whether it is done.
    """
    hosts = all_gather_json(world, "train", f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    first = hosts.index(hosts[world.rank])
    future: Future[T | None] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    if world.rank == first:
        threading.Thread(target=run, daemon=True).start()
    else:
        future.set_result(None)
    while world.all_reduce(torch.tensor(len(wait([future], timeout=0.5).not_done)), "max"):
        pass
    result = together(world, "train", future.result)[first]
    assert result is not None
    return result
