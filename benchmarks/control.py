"""What checks cost as a cluster grows: time, messages, threads and sockets, with every rank as a host of its own.

A *step* is six control exchanges, as many as FSDP may make. Ranks talk over TCP on the loopback interface.
"""

import argparse
import math
import statistics
import time
from typing import NamedTuple
from unittest import mock

import psutil
import torch

import shardmesh as sm
from benchmarks import harness
from shardmesh.comm.transports.network.links import Link
from shardmesh.comm.transports.network.tree import Node

EXCHANGES = 6
STEPS = 20
CLUSTER = 4096
LATENCY = 50e-6
"""Seconds that the projection adds for each message that crosses a real network."""


class Costs(NamedTuple):
    """One rank's costs. Those of time and messages are for one step."""

    seconds: float
    cpu_seconds: float
    messages: float
    threads: int
    sockets: int


def measure(world: sm.Group) -> Costs:
    facts, process = torch.arange(8), psutil.Process()

    def step() -> float:
        start = time.perf_counter()
        for _ in range(EXCHANGES):
            world.all_reduce(facts, "max")
        return time.perf_counter() - start

    with sm.DeviceMesh({"dp": -1, "tp": 2}):  # Its groups are never used.
        with mock.patch.object(Link, "write", autospec=True, side_effect=Link.write) as write:
            step()
        for _ in range(STEPS):  # A forked rank begins by copying each page that it writes to.
            step()
        start = time.process_time()
        seconds = statistics.median(step() for _ in range(STEPS))
        cpu_seconds = (time.process_time() - start) / STEPS
        costs = Costs(seconds, cpu_seconds, write.call_count, process.num_threads(), len(process.net_connections()))
        world.barrier()
    return costs


def longest_path(hosts: int, own: float, per_message: float) -> float:
    """Seconds until the last of `hosts` leaders ends one exchange, if all begin together and each has its own core.

    A call takes a rank `own` seconds, and each message that it sends or receives half of `per_message`.
    """
    nodes = [Node.of(host, range(hosts)) for host in range(hosts)]

    def sent_up(host: int) -> float:
        now = own
        for child in nodes[host].children:
            now = max(now, sent_up(child) + LATENCY) + per_message / 2
        return now + per_message / 2

    def ended(host: int, arrival: float) -> float:
        now = last = arrival + LATENCY + per_message / 2
        for child in reversed(nodes[host].children):
            now += per_message / 2
            last = max(last, ended(child, now))
        return last

    roots = [host for host, node in enumerate(nodes) if node.half is not None]
    return max(ended(root, max(map(sent_up, roots))) for root in roots)


def projection(ranks: list[Costs]) -> list[float]:
    """Costs of a call and of a message, fitted to the ranks' CPU times, and what they make of a step in the cluster."""
    fit = statistics.linear_regression([rank.messages for rank in ranks], [rank.cpu_seconds for rank in ranks])
    own, per_message = fit.intercept / EXCHANGES, fit.slope
    cpu_seconds = EXCHANGES * (own + math.ceil(math.log2(CLUSTER)) * per_message)
    return [own * 1e6, per_message * 1e6, cpu_seconds * 1e3, EXCHANGES * longest_path(CLUSTER, own, per_message) * 1e3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16, 32, 64], help="each at least 4")
    runs = {size: sm.spawn(measure, size, backend="gloo") for size in parser.parse_args().ranks}
    rows = []
    for size, ranks in runs.items():
        seconds, cpu_seconds, messages, threads, sockets = map(max, zip(*ranks))
        assert messages == EXCHANGES * math.ceil(math.log2(size)), "the projection assumes the tree"
        rows.append([size, cpu_seconds * 1e3, seconds * 1e3, messages, threads, sockets])
    header = ["hosts", "CPU time, ms", "elapsed, ms", "messages sent", "threads", "sockets"]
    harness.print_table("A step's control on the busiest rank; all ranks share this machine's cores", header, rows)
    harness.print_table(
        f"Projected to {CLUSTER:,} hosts, with {LATENCY * 1e6:.0f} µs of latency",
        ["fitted to hosts", "a call, µs", "a message each way, µs", "CPU time, ms", "elapsed, ms"],
        [[size, *projection(ranks)] for size, ranks in runs.items()],
    )


if __name__ == "__main__":
    main()
