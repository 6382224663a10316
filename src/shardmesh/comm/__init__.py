"""Groups of ranks, and the checked collectives that they run."""

from shardmesh.comm.calls import ReduceOp
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.group import Group
from shardmesh.comm.handle import Handle
from shardmesh.comm.job import device, init, shutdown, world
from shardmesh.comm.launch.spawning import spawn
from shardmesh.comm.observing import observe, record
from shardmesh.comm.registry import backends, register_backend
from shardmesh.comm.reports import Record
from shardmesh.comm.runtime import RankLocal
from shardmesh.comm.stopping import stop_requested
from shardmesh.comm.transports.base import DeviceType

__all__ = [
    "CommunicationConfig",
    "DeviceType",
    "Group",
    "Handle",
    "RankLocal",
    "Record",
    "ReduceOp",
    "backends",
    "device",
    "init",
    "observe",
    "record",
    "register_backend",
    "shutdown",
    "spawn",
    "stop_requested",
    "world",
]
