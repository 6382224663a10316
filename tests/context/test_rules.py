"""Attention, convolution and padding along a sequence that is cut, against one process."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import shardmesh as sm


def compare(mesh, fn, tensors, placements):
    """Checks the result and every gradient. Returns the result's placements, and the collectives of forward."""
    plain = [x.clone().requires_grad_() for x in tensors]
    spread = [sm.distribute(x, mesh, p) if p else x.detach().requires_grad_() for x, p in zip(plain, placements)]
    expected = fn(*plain)
    with sm.comm.record() as calls:
        actual = fn(*spread)
    torch.testing.assert_close(whole := actual.full_tensor(), expected)
    expected.sin().sum().backward()
    whole.sin().sum().backward()
    for ours, theirs in zip(spread, plain):
        torch.testing.assert_close(ours.grad.full_tensor() if isinstance(ours, sm.DTensor) else ours.grad, theirs.grad)
    return actual.placements, calls


def draw(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator).to(device) for shape in shapes]


def attention_cases(world, device="cpu"):
    mesh = sm.DeviceMesh({"cp": -1})
    for (heads, kv_heads), length, way in itertools.product(
        [(6, 6), (6, 2), (9, 3), (6, 1), (1, 1)], [2, 13], ["causal", "full", "masked"]
    ):
        *tensors, bias = draw(
            *[(2, n, length, 4) for n in (heads, kv_heads, kv_heads)], (length, length), device=device
        )
        options = {"is_causal": way == "causal", "attn_mask": bias if way == "masked" else None, "enable_gqa": True}
        placements, calls = compare(
            mesh,
            lambda *x, options=options: F.scaled_dot_product_attention(*x, **options),
            tensors,
            [[sm.Shard(2)]] * 3,
        )
        assert placements == (sm.Shard(2),)
        if heads >= world.size:
            assert {call.name for call in calls} == {"all_to_all"}


@pytest.mark.parametrize("size", [2, 3])
def test_attention_trades_positions_for_heads(ranks, size):
    ranks(attention_cases, size)


@pytest.mark.cuda
def test_attention_on_gpus(gpus):
    gpus(attention_cases, 2, "cuda")


@pytest.mark.parametrize("kv_heads", [2, 4, 8])
def test_attention_whose_heads_are_split_already(ranks, kv_heads):
    def run(world):
        tensors = draw(*[(1, n, 7, 4) for n in (8, kv_heads, kv_heads)])
        _, calls = compare(
            sm.DeviceMesh({"cp": 2, "tp": 2}),
            lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
            tensors,
            [[sm.Shard(2), sm.Shard(1)]] * 3,
        )
        assert [(call.name, call.group) for call in calls] == [("all_to_all", "cp")] * 4

    ranks(run, 4)


def test_one_head_needs_no_mask_in_memory(ranks):
    def run(world):
        mesh, length = sm.DeviceMesh({"cp": -1}), 2048
        x = sm.distribute(torch.randn(1, 1, length, 4, requires_grad=True), mesh, [sm.Shard(2)])
        with torch.profiler.profile(profile_memory=True) as profile:
            F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert max(ranks(run, 2, backend="shm")) < 2048 * 2048 // 8


def test_a_convolution_fetches_only_a_halo(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"cp": -1})
        for width, dilation, groups in [(1, 1, 1), (4, 1, 6), (3, 2, 2)]:
            reach = dilation * (width - 1)
            for padding in {0, reach // 2, reach}:
                options = {"padding": padding, "dilation": dilation, "groups": groups}
                _, calls = compare(
                    mesh,
                    lambda *x, options=options: F.conv1d(*x, **options),
                    draw((2, 6, 31), (6, 6 // groups, width), (6,)),
                    [[sm.Shard(2)], None, None],
                )
                assert sum(call.bytes for call in calls) == 2 * 6 * reach * world.size * 8

    ranks(run, 3)


def test_padding_goes_to_the_outer_ranks(ranks):
    def run(world):
        for length in (2, 7):
            arguments = lambda x: F.pad(x, (0, 0, 3, 1), value=2.0), draw((2, length, 3)), [[sm.Shard(1)]]
            assert not compare(sm.DeviceMesh({"cp": -1}), *arguments)[1]

    ranks(run, 3)
