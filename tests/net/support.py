"""What the network tests share."""

import inspect
from contextlib import contextmanager
from unittest import mock

from shardmesh.comm.transports.shm import segment
from tests.comm import test_conformance


def conformance_cases(*, without=()):
    """The bodies of the conformance suite, each a function of a group named "world"."""
    tests = {name: test for name, test in vars(test_conformance).items() if name.startswith("test_")}
    bodies = {name: inspect.getclosurevars(test).nonlocals.get("fn") for name, test in tests.items()}
    assert len(bodies) > 15 and set(without) <= set(bodies)
    return [body for name, body in bodies.items() if body and name not in without]


@contextmanager
def on_hosts(world, hosts):
    """The ranks of `world`, as if each ran on the host that its letter in `hosts` names. Nobody picks a backend."""
    with mock.patch.object(segment, "host_key", lambda: hosts[world.rank]), world.duplicate("world") as group:
        yield group
