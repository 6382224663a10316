"""The settings of a job's communication."""

from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class CommunicationConfig:
    """Settings for a group, which its subgroups inherit.

    Attributes:
        timeout: Seconds that a rank waits for the others before it gives up.
        log: Report each operation's bytes and time to the logger "shardmesh.comm", at level INFO.
        pinned_memory: Use page-locked host memory for staging and offloading GPU tensors.
    """

    timeout: float = 300
    log: bool = False
    pinned_memory: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, Real):
            raise TypeError(f"timeout is a number of seconds, not {self.timeout!r}")
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout}")
