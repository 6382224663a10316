"""Damage, misfits, full disks and kills: a clear error on every rank, and nothing lost."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

import shardmesh as sm
from shardmesh.checkpoint import folder, manifest, tensorfile
from tests.checkpoint import kills
from tests.checkpoint.common import adamw, assert_equal, load_plain, net, save_trained, shard, snapshot, train

RELEASED = Path(__file__).parent / "version-1"


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    return path, ranks(save_trained, 2, path)[0]


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "checkpoint"))


def data_files(path):
    return sorted(path.glob("*.safetensors"))


def refused(world, path, match, build=net, make_optimizer=adamw):
    """The load fails on this rank, changes nothing, and leaves the ranks able to go on."""
    model = shard(build()) if world else build()
    optimizer = make_optimizer(model)
    train(model, optimizer, 1)
    before, random = snapshot(model, optimizer), torch.get_rng_state()
    with pytest.raises(sm.CheckpointError, match=match) as caught:
        sm.load(path, model, optimizer)
    assert not isinstance(caught.value, FileNotFoundError)
    assert_equal([snapshot(model, optimizer), torch.get_rng_state()], [before, random])


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: path.write_bytes(path.read_bytes() + b"x"),
        lambda path: flip(path, -1),
        lambda path: flip(path, 20),
    ],
    ids=["missing", "truncated", "longer", "flipped", "header"],
)
def test_a_damaged_file_is_named(ranks, saved, damage):
    file = data_files(saved)[1]
    damage(file)
    ranks(refused, 3, saved, file.name)
    refused(None, saved, file.name)


def test_every_byte_is_under_a_checksum(ranks, tmp_path):
    def save(world):
        model = shard(nn.Linear(3, 2))
        torch.manual_seed(world.rank)
        sm.save(tmp_path, model, extra={"rate": 0.125, "own": torch.tensor(world.rank)})

    ranks(save, 2)
    model = nn.Linear(3, 2)
    for file in tmp_path.iterdir():
        size = file.stat().st_size
        for offset in {*range(0, size, size // 60), *range(size - 5, size)}:
            flip(file, offset)
            with pytest.raises(sm.CheckpointError, match=file.name):
                sm.load(tmp_path, model)
            flip(file, offset)
    assert sm.load(tmp_path, model)["rate"] == 0.125


def test_a_flipped_weight_is_named(ranks, saved):
    file = data_files(saved)[1]
    with tensorfile.Files() as files:
        flip(file, dict(files.tensors(file))["model/up.weight@0"].offset + 5)
    ranks(refused, 2, saved, "checksum of 'model/up.weight'")


def with_more():
    model = net()
    model.more = nn.Linear(1, 1)
    return model


def with_less():
    model = net()
    del model.nothing
    return model


def test_a_checkpoint_that_does_not_fit_is_refused(ranks, saved):
    def run(world):
        refused(world, saved, r"'up.weight' was saved with shape \[7, 5\], but .* \[8, 5\]", lambda: net(hidden=8))
        refused(world, saved, "checkpoint lacks 'more.bias', 'more.weight'", with_more)
        refused(world, saved, "model lacks 'nothing'", with_less)
        refused(world, saved, "AdamW, which does not fit SGD", net, lambda m: torch.optim.SGD(m.parameters()))
        refused(world, saved, "only one of them has 'down.bias'", net, lambda m: torch.optim.AdamW([m.scale]))

    ranks(run, 2)


def test_ties_and_optimizers_must_match(tmp_path):
    untied = net()
    untied.head.weight = nn.Parameter(torch.zeros(11, 5))
    sm.save(tmp_path, untied)
    refused(None, tmp_path, "ties 'embedding.weight' to 'head.weight'")
    sm.save(tmp_path, net())
    refused(None, tmp_path, "holds 0 optimizers")
    sm.load(tmp_path, untied)
    assert torch.equal(untied.head.weight, net().head.weight)


def test_a_missing_checkpoint_is_also_a_file_not_found_error(ranks, tmp_path):
    def run(world):
        for path in (tmp_path, tmp_path / "none"):
            with pytest.raises(FileNotFoundError, match="no checkpoint") as caught:
                sm.load(path, shard(net()))
            assert isinstance(caught.value, sm.CheckpointError)

    ranks(run, 2)


def test_a_lost_manifest_is_damage_and_its_data_stays_until_a_save_commits(ranks, saved, original, monkeypatch):
    (saved / "manifest.json").rename(saved / "elsewhere")
    ranks(refused, 2, saved, "data files are there, but manifest.json is missing")
    with monkeypatch.context() as patch, pytest.raises(sm.CheckpointError, match="No space left"):
        patch.setattr(tensorfile.Writer, "append", raiser(OSError(errno.ENOSPC, "No space left")))
        sm.save(saved, net())
    shutil.copy(saved / "elsewhere", saved / "manifest.json")
    assert_equal(load_plain(saved), original[1])
    (saved / "manifest.json").unlink()
    sm.save(saved, net(), extra="new")
    assert sm.load(saved, net()) == "new" and len(data_files(saved)) == 1


def raiser(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")], ids=repr)
def test_a_first_save_that_was_cut_short_is_no_checkpoint(tmp_path, monkeypatch, error):
    unlink = Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(tensorfile.Writer, "append", raiser(error))
        patch.setattr(Path, "unlink", lambda p, **k: (unlink if p.suffix == ".pending" else raiser(OSError()))(p, **k))
        for _ in range(2):
            with pytest.raises((KeyboardInterrupt, sm.CheckpointError)):
                sm.save(tmp_path, net())
            with pytest.raises(FileNotFoundError):
                sm.load(tmp_path, net())
    assert len(data_files(tmp_path)) == 2
    sm.save(tmp_path, net())
    assert len(os.listdir(tmp_path)) == 2


def test_a_ruined_manifest_is_replaced_but_not_one_of_another_program(saved):
    (saved / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(sm.CheckpointError, match="will not be overwritten"):
        sm.save(saved, net())
    assert (saved / "manifest.json").read_text() == '{"name": "mine"}' and len(os.listdir(saved)) == 3
    (saved / "manifest.json").write_bytes(bytes(100))
    sm.save(saved, net(), extra="new")
    assert sm.load(saved, net()) == "new"


def piece_of(contents):
    """As [rank, start, shape]."""
    return contents["tilings"][contents["tensors"]["model/up.weight"][0]["tiling"]][1]


def setting(index, value):
    return lambda contents: piece_of(contents).__setitem__(index, value)


EDITS = {
    "not a data file in its folder": lambda c: c["files"][0].update(name="../" + c["files"][0]["name"]),
    "'/tmp/x' is not a data file": lambda c: c["files"][0].update(name="/tmp/x"),
    "cover it exactly once": setting(1, [3, 0]),
    "do not cover it": lambda c: c["tensors"]["model/up.weight"][0].update(shape=[2**40, 5]),
    "pieces of 'model/up.weight' do not": setting(2, [2**40, 5]),
    "-8 is not a count": setting(0, -8),
    "names no file": setting(0, 2),
    "does not hold the piece 'model/up.weight@1'": setting(0, 0),
    "no dtype 'load'": lambda c: c["tensors"]["model/up.weight"][0].update(dtype="load"),
    "KeyError.*state": lambda c: c.pop("state"),
    "manifest.*to float": lambda c: c["state"]["extra"][0].update(value={"$float": "x"}),
    r"KeyError.*\$pickle": lambda c: c["state"]["extra"][0].update(value={"$pickle": "x"}),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_manifest_is_checked_even_under_a_right_checksum(saved, message):
    contents = json.loads((saved / "manifest.json").read_text())["contents"]
    EDITS[message](contents)
    (saved / "manifest.json").write_bytes(manifest.render(contents))
    refused(None, saved, message)


def test_malformed_huge_and_newer_manifests(saved):
    path = saved / "manifest.json"
    text = path.read_bytes()
    for bad in (b"", b"[]", b"\xff\xfe\x00", text[:-40], b"[" * 10**6, b'{"format": "shardmesh", "version": "1"}'):
        path.write_bytes(bad)
        refused(None, saved, "not a valid manifest")
    path.write_bytes(text.replace(b'"version":2', b'"version":3'))
    refused(None, saved, "version 3.*Upgrade")
    os.truncate(path, 2**36)
    refused(None, saved, "256 MiB")


def test_a_manifest_that_an_editor_has_reformatted_still_loads(saved, original):
    path = saved / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_equal(load_plain(saved), original[1])


def test_the_first_released_format_still_opens(ranks):
    """Never regenerate this folder. Two ranks saved it, with one weight cut by rows and a buffer that differs."""

    def run(world):
        model = nn.Linear(2, 3)
        model.register_buffer("seen", torch.zeros(1, dtype=torch.int64))
        model = sm.FSDP(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.1)
        extra = sm.load(RELEASED, model, optimizer)
        state = snapshot(model, optimizer)
        assert state["model"]["weight"].tolist() == [[-2, -1], [0, 1], [2, 3]]
        assert state["optimizer"]["state"][0]["momentum_buffer"].tolist() == [[-4, -2], [0, 2], [4, 6]]
        assert optimizer.param_groups[0]["lr"] == 0.25
        assert torch.initial_seed() == 7
        return extra, model.seen.item()

    assert ranks(run, 3) == [({"step": 3, "range": (rank, float("inf"))}, 10 + rank) for rank in (0, 1, 0)]


@pytest.mark.parametrize("edit", [{"start": [1, 0]}, {"shape": [2**40, 2]}, {"offset": -8}, {"offset": 8}], ids=str)
def test_a_manifest_of_version_1_is_checked_too(tmp_path, edit):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    contents = json.loads((tmp_path / "manifest.json").read_text())["contents"]
    contents["tensors"]["model/weight"][0]["pieces"][1].update(edit)
    (tmp_path / "manifest.json").write_bytes(manifest.render(contents).replace(b'"version":2', b'"version":1', 1))
    model = nn.Linear(2, 3)
    model.register_buffer("seen", torch.zeros(1, dtype=torch.int64))
    with pytest.raises(sm.CheckpointError, match=r"'model/weight'|not a count"):
        sm.load(tmp_path, model)


def test_data_files_are_ordinary_safetensors(saved, original):
    parts = []
    for file in data_files(saved):
        with safetensors.safe_open(file, "pt") as opened:
            parts.append(opened.get_tensor("model/up.weight@0"))
    assert torch.equal(torch.cat(parts), original[1]["model"]["up.weight"])


def test_a_large_checkpoint_that_is_replaced_leaves_no_name_and_no_open_file(tmp_path):
    model = nn.Linear(2100, 2100)
    for step in range(2):
        sm.save(tmp_path, model, extra=step)
        assert len(os.listdir(tmp_path)) == 2
    folder.finish_freeing()
    assert not [link for link in Path("/proc/self/fd").iterdir() if str(tmp_path) in str(link.resolve())]
    assert sm.load(tmp_path, model) == 1


def test_files_of_others_are_left_alone(saved, tmp_path):
    names = ["notes.txt", "model.safetensors", "shardmesh-best.safetensors", "manifest.json.bak"]
    for name in names:
        (saved / name).write_text("mine")
    sm.save(saved, net())
    assert [(saved / name).read_text() for name in names] == ["mine"] * 4 and len(os.listdir(saved)) == 6
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(sm.CheckpointError, match="will not be overwritten"):
        sm.save(tmp_path, net())
    assert (tmp_path / "manifest.json").read_text() == "{}"
    with pytest.raises(sm.CheckpointError, match="is a file"):
        sm.save(saved / "notes.txt", net())


def test_a_value_that_one_rank_cannot_save_is_an_error_on_all(ranks, saved, original):
    def run(world):
        model, loop = shard(net()), []
        loop.append(loop)
        with pytest.raises(TypeError, match=r"extra/loader/0, a Linear.*state_dict"):
            sm.save(saved, model, extra={"loader": [nn.Linear(1, 1) if world.rank else None]})
        with pytest.raises(sm.CheckpointError, match="contains itself"):
            sm.save(saved, model, extra=loop)
        with pytest.raises(sm.CheckpointError, match="did not all pass"):
            sm.save(saved, model, extra=model.up.weight if world.rank else None)
        with pytest.raises(sm.CheckpointError, match="not the model's"):
            sm.save(saved, model, adamw(net()))

    ranks(run, 2)
    assert_equal(load_plain(saved), original[1])


def test_a_folder_that_not_all_ranks_see(ranks, saved, tmp_path):
    def run(world):
        path = tmp_path / "another host" if world.rank else saved
        with pytest.raises(sm.CheckpointError, match="all hosts share"):
            sm.save(path, shard(net()))
        refused(world, path, "all hosts share")

    before = sorted(os.listdir(saved))
    ranks(run, 2)
    assert sorted(os.listdir(saved)) == before


@pytest.mark.parametrize("async_op", [False, True])
def test_a_full_disk(ranks, saved, original, async_op):
    def run(world):
        model, limits = shard(net(1)), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if world.rank == 1 else limits)
        try:
            with pytest.raises(sm.CheckpointError, match="File too large"):
                sm.save(saved, model, async_op=async_op).wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(os.listdir(saved)) == 3
        assert_equal(load_plain(saved), original[1])
        return save_trained(world, saved, seed=2)

    assert_equal(ranks(run, 2, backend="shm")[0], load_plain(saved))


def test_a_failure_of_any_sync_leaves_a_whole_checkpoint(saved, original, monkeypatch):
    calls, fsync, model = [], os.fsync, net(1)

    def failing(descriptor):
        calls.append(Path(os.readlink(f"/proc/self/fd/{descriptor}")).suffix)
        if len(calls) == fatal:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    for fatal in range(1, 5):
        calls.clear()
        with pytest.raises(sm.CheckpointError, match="No space left"):
            sm.save(saved, model, extra="new")
        assert sm.load(saved, net()) == ("new" if fatal == 4 else {"seed": 0})
    assert calls == [".safetensors", ".pending", "", ""]  # the data, the manifest, their names, the rename


def test_an_asynchronous_failure_that_nobody_saw_is_raised_by_the_next_save(ranks, tmp_path):
    def run(world):
        model = shard(net())
        sm.save(tmp_path / "file" / "below", model, async_op=True)
        with pytest.raises(sm.CheckpointError, match="save before this one failed"):
            sm.save(tmp_path / "good", model)
        sm.save(tmp_path / "good", model)

    (tmp_path / "file").touch()
    ranks(run, 2)


def test_a_rank_that_is_killed_while_saving(ranks, saved, original):
    def run(world):
        model = shard(net(1))
        if world.rank == 0:
            tensorfile.Writer.append = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sm.PeerLostError):
            sm.save(saved, model)

    with pytest.raises(sm.CommunicationError):
        ranks(run, 2, backend="shm")
    assert len(os.listdir(saved)) > 3
    assert_equal(load_plain(saved), original[1])
    assert_equal(ranks(save_trained, 2, saved)[0], load_plain(saved))
    assert len(os.listdir(saved)) == 3


def test_a_program_that_ends_during_an_asynchronous_save_finishes_it(tmp_path):
    program = "import sys, torch, shardmesh as sm; sm.save(sys.argv[1], torch.nn.Linear(3000, 3000), None, 5, True)"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    with sm.empty_init():
        model = nn.Linear(3000, 3000)
    assert sm.load(tmp_path, model) == 5


@pytest.mark.long
def test_kills_at_random_moments(tmp_path):
    assert kills.run(tmp_path, 8).total() == 8


def test_loading_while_another_job_saves(saved, monkeypatch):
    check = manifest.Manifest.check_files

    def overtaken(*args):
        monkeypatch.undo()
        sm.save(saved, net(), extra="newer")
        check(*args)

    monkeypatch.setattr(manifest.Manifest, "check_files", overtaken)
    assert sm.load(saved, net()) == "newer"


def test_two_jobs_that_save_into_one_folder_take_turns(tmp_path):
    def job(world, seed):
        model = nn.Linear(2, 2)
        nn.init.constant_(model.weight, seed)
        for _ in range(10):
            sm.save(tmp_path, model, extra=seed)
        finished.append(seed)

    finished, model = [], nn.Linear(2, 2)
    threads = [threading.Thread(target=sm.spawn, args=(job, 1, n), kwargs={"backend": "simulated"}) for n in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert sm.load(tmp_path, model) == model.weight[0, 0] and len(finished) == len(os.listdir(tmp_path)) == 2
