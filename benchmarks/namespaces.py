"""Two hosts on one machine: network namespaces joined by a veth pair, whose ranks do not share memory."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

INTERFACE = "wire"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def obstacle() -> str | None:
    """Why the hosts cannot be made here, if they cannot."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"making network namespaces needs {', '.join(missing)}"
    probe = subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    if probe.returncode:
        return f"making network namespaces needs root (CAP_SYS_ADMIN, CAP_NET_ADMIN) and veth: {probe.stderr.strip()}"
    return None


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[list[list[str]]]:
    """For each host, the words that run a command on it. `rate`, such as "1gbit", limits the link.

    The namespaces have no names and no way out. Each lasts while a process that reads our pipe does, so none is left.
    """
    with ExitStack() as stack:
        holders = []
        for _ in ADDRESSES:
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holders.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            holders[-1].stdout.readline()
        hosts = [["nsenter", "--target", str(holder.pid), "--net"] for holder in holders]
        commands = [(hosts[0], f"ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {holders[1].pid}")]
        for host, address in zip(hosts, ADDRESSES):
            commands.append((host, f"ip address add {address}/24 dev {INTERFACE}"))
            commands += [(host, f"ip link set {interface} up") for interface in ("lo", INTERFACE)]
            if rate:
                commands.append((host, f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 100ms"))
        for host, command in commands:
            subprocess.run([*host, *command.split()], check=True)
        yield hosts


def torchrun(
    hosts: Sequence[list[str]], ranks_per_host: int, arguments: Sequence[str], env: Mapping[str, str] | None = None
) -> None:
    """Runs a job as a user would on real hosts, and raises if it fails."""
    common = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"]
    common += [f"--nproc-per-node={ranks_per_host}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    agents = [
        subprocess.Popen([*host, *common, f"--node-rank={i}", *arguments], env=env) for i, host in enumerate(hosts)
    ]
    try:
        while None in (codes := [agent.poll() for agent in agents]) and not any(codes):
            time.sleep(0.1)
        if any(codes):
            raise RuntimeError(f"torchrun exited with codes {codes}")
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
