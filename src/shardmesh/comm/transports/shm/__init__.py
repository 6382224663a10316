"""Shared memory, for the ranks of one Linux host.

`programs` turns a call into a list of copies and reductions, `engine` runs such a list, and `transport` deals with
whatever interrupts it. `shortcut` takes a repeated call straight to the engine. `compiler` turns those two into machine
code, once for a machine, and `loader` links it. All of that is imported when the first transport is made.
"""

import importlib
import platform
import sys

from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Transport


class ShmBackend:
    name = "shm"
    priority = 30
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

    def prepare(self) -> None:
        """Loads the compiled code, and compiles it first if no process has."""
        if self.is_available():
            importlib.import_module(f"{__name__}.transport")

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        from shardmesh.comm.transports.shm.transport import connect

        return connect(members)
