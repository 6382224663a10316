"""`spawn` returns results or the first cause, and leaves nothing behind."""

import atexit
import gc
import ipaddress
import linecache
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import shardmesh as sm


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_the_first_cause_is_raised_with_its_traceback(ranks, backend):
    def fail(world, error):
        if world.rank == 1:
            raise error()
        world.barrier()

    with pytest.raises(ZeroDivisionError) as caught:
        ranks(fail, 3, ZeroDivisionError, backend=backend)
    printed = "".join(traceback.format_exception(caught.value))
    assert "on rank 1" in printed and "raise error()" in printed
    with pytest.raises(Exception, match="this and that"):
        ranks(fail, 3, lambda: Unpicklable("this", "that"), backend=backend)
    with pytest.raises(sm.PeerLostError, match=r"rank 1 of 3 called sys.exit\(0\)"):
        ranks(fail, 3, lambda: SystemExit(0), backend=backend)


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_each_rank_has_its_own_arguments_world_and_random_state(ranks, backend):
    def run(world, x):
        torch.manual_seed(world.rank)
        x += world.rank
        sm.world().barrier()
        return x + torch.rand(()), sm.init() is world

    x = torch.zeros(())
    expected = [(rank + torch.rand((), generator=torch.Generator().manual_seed(rank)), True) for rank in range(3)]
    assert ranks(run, 3, x, backend=backend) == expected and x == 0


def test_a_notebook_function_keeps_its_lines_and_its_modules(ranks, monkeypatch):
    lines = ["def work(world):\n", "    raise KeyError(cudnn.enabled, torch.ones(1).item(), world.config)\n"]
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, lines, "<cell 3>"))
    notebook = {"__name__": "__main__", "torch": torch, "cudnn": torch.backends.cudnn}
    exec(compile("".join(lines), "<cell 3>", "exec"), notebook)
    with pytest.raises(KeyError) as caught:
        ranks(notebook["work"], 2, backend="shm")
    assert lines[1].strip() in str(caught.value.__cause__)


def test_a_rank_ends_as_a_program_does_and_loads_only_what_it_uses(tmp_path):
    def run(world):
        os.forgotten = open(tmp_path / f"open {world.rank}", "w")  # noqa: SIM115
        os.forgotten.write("kept")
        atexit.register((tmp_path / f"handler {world.rank}").write_text, "kept")
        assert sm.world().all_reduce(torch.ones(1)) == 2 and gc.isenabled()
        return {"shardmesh.tensor"} & set(sys.modules)

    assert sm.spawn(run, 2) == [set(), set()]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"] * 4


def test_bad_arguments():
    for kind, words, arguments in [
        (TypeError, "function first", (2, print)),
        (ValueError, "at least 1", (print, 0)),
        (TypeError, "pickle", (print, 2, threading.Lock())),
    ]:
        with pytest.raises(kind, match=words):
            sm.spawn(*arguments)


def test_two_jobs_at_once_listen_on_loopback_only(ranks, tmp_path):
    def run(world, value, parent):
        (tmp_path / str(value)).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        over_tcp = world.subgroup([0, 1], backend="gloo")
        sockets = [item for pid in (os.getpid(), parent) for item in psutil.Process(pid).net_connections()]
        addresses = [ipaddress.ip_address(item.laddr.ip) for item in sockets if item.status == "LISTEN"]
        assert addresses and all(address.is_loopback for address in addresses), addresses
        return {group.all_reduce(torch.tensor(value)).item() for group in [world] * 200 + [over_tcp]}

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(sm.spawn, run, 2, 1, os.getpid())
        assert ranks(run, 2, 10, os.getpid(), backend="shm") == [{20}] * 2
        assert other.result() == [{2}] * 2


# Given on the command line, this has no file that ranks could import, like a notebook's cell.
CELL = """
import os, subprocess, sys, time, shardmesh as sm

class Greeting:
    word = "ready"

def work(world):
    helper = subprocess.Popen(["sleep", "100"])
    world.barrier()
    if world.rank == 0:
        print(Greeting.word, flush=True)
        world.barrier()
    time.sleep(100)

try:
    sm.spawn(work, 2)
except (KeyboardInterrupt, sm.CommunicationError) as error:
    print(type(error).__name__, flush=True)
    sys.stdin.read()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("victims", "number", "error"),
    [
        ("parent", signal.SIGINT, "KeyboardInterrupt"),
        ("parent", signal.SIGKILL, ""),
        ("ranks", signal.SIGKILL, "PeerLostError"),
    ],
)
def test_nothing_is_left_behind(victims, number, error, tmp_path):
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # Background jobs ignore it.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(
        [sys.executable, "-c", restore + CELL], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    ) as parent:
        assert parent.stdout.readline() == "ready\n"
        family, (launcher,) = parent.children(recursive=True), parent.children()
        assert len(family) == 5
        for process in [parent] if victims == "parent" else launcher.children():
            process.send_signal(number)
        assert parent.stdout.readline().strip() == error
        deadline = time.monotonic() + 5
        while any(map(is_alive, family)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert not os.listdir(tmp_path)


ELSEWHERE = """
import os, sys, psutil, torch, torch._dynamo
for name in ("register_at_fork", "memfd_create", "sched_getaffinity", "sched_getscheduler", "sched_setscheduler"):
    delattr(os, name)
sys.platform = "darwin"
import shardmesh as sm

def step(world):
    model = sm.FSDP(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    return world.backend, model.bias.grad.full_tensor().tolist()

assert sm.spawn(step, 2, backend="gloo") == [("gloo", [1, 1])] * 2
del os.fork
assert step(sm.init()) == ("gloo", [1, 1])
assert sm.spawn(step, 2, backend="simulated") == [("simulated", [1, 1])] * 2
try:
    sm.spawn(step, 2)
except RuntimeError as error:
    print(error)
"""


def test_a_system_without_linuxs_calls():
    output = subprocess.run([sys.executable, "-c", ELSEWHERE], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "os.fork, which this system lacks. Start the program with torchrun" in output
