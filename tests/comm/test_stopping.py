"""`stop_requested` gives all ranks one answer, and whatever launched them lets them finish."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import shardmesh as sm


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_all_ranks_stop_at_the_same_call(ranks, backend, number):
    def run(world):
        answers = []
        for step in range(5):
            world.barrier()
            if step == 2 and world.rank == 1:
                signal.raise_signal(number)
            answers.append(sm.stop_requested())
        return answers

    before = handlers()
    assert ranks(run, 3, backend=backend) == [[False, False, True, True, True]] * 3
    assert handlers() == before


def test_earlier_handlers_run_and_a_second_ctrl_c_interrupts(ranks):
    def run(world):
        seen = []
        signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
        try:
            assert not sm.stop_requested()
            for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
                signal.raise_signal(number)
            assert sm.stop_requested() and seen == [signal.SIGTERM] * 2
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    ranks(run, 2, backend="shm")


def test_signals_act_as_before_once_the_rank_has_left(ranks):
    def run(world):
        before = handlers()
        sm.stop_requested()
        sm.shutdown()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert handlers() == before

    ranks(run, 2, backend="shm")


def test_other_threads_may_ask_after_the_main_one(ranks):
    def run(world):
        with ThreadPoolExecutor(1) as thread:
            with pytest.raises(RuntimeError, match="only on the main thread"):
                thread.submit(sm.stop_requested).result()
            sm.stop_requested()
            if world.rank == 0:
                signal.raise_signal(signal.SIGTERM)
            return thread.submit(sm.stop_requested).result()

    assert ranks(run, 2, backend="shm") == [True, True]


def test_a_loaders_dying_workers_do_not_interrupt_the_save(ranks):
    def run(world):
        sm.stop_requested()
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(batches)
        (worker,) = psutil.Process().children()
        subprocess.run(["sh", "-c", f"kill {os.getpid()} {worker.pid}"], check=True)
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        time.sleep(0.1)
        return sm.stop_requested()

    assert ranks(run, 1, backend="shm") == [True]


PROGRAM = """
import os, pathlib, signal, sys, time, shardmesh as sm

def main(world, folder):
    step = 0
    while not sm.stop_requested():
        if (step := step + 1) == 1 and world.rank == 0:
            print("ready", flush=True)
        time.sleep(0.01)
    time.sleep(0.5)
    world.barrier()
    pathlib.Path(folder, f"saved {world.rank}").write_text(str(step))

signal.signal(signal.SIGINT, signal.default_int_handler)
main(sm.init(), sys.argv[1]) if "RANK" in os.environ else sm.spawn(main, 2, sys.argv[1])
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launcher", "send", "number"),
    [([], os.kill, signal.SIGTERM), ([], os.killpg, signal.SIGTERM), ([], os.killpg, signal.SIGINT),
     (TORCHRUN, os.kill, signal.SIGTERM)],
)  # fmt: skip
def test_the_launcher_lets_the_ranks_finish(launcher, send, number, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, *launcher, tmp_path / "program.py", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, number)
        assert job.wait() == 0 or launcher  # torchrun reports the signal.
    first, second = (path.read_text() for path in tmp_path.glob("saved *"))
    assert first == second
