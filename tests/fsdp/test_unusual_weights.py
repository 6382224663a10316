"""Parameters that are more than a dense tensor, and layers that treat theirs in a way of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import shardmesh as sm
from tests.fsdp.parity import assert_same, block, data, device, everywhere, on_both, pair, plain_loss, train


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.multiplier

    @property
    def fan_in(self):
        return self.shape[1]


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return 2 * result if func is F.linear else result


class Tagged(nn.Linear):
    def forward(self, x):
        self.weight.calls = getattr(self.weight, "calls", 0) + 1
        weight = self.weight.scaled() / self.weight.fan_in if isinstance(self.weight, Scaled) else self.weight
        return F.linear(x, weight, self.bias) * getattr(self.weight, "multiplier", 1.0)


class Subclassed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Tagged(6, 6, dtype=torch.float64, device=device()) for _ in range(3))
        for layer, cls in zip(self.layers, (nn.Parameter, Scaled, Doubling)):
            layer.weight = cls(layer.weight.detach())
            layer.weight.multiplier = 3.0

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return F.linear(x @ self.layers[1].weight.scaled(), self.layers[2].weight)


@pytest.mark.parametrize("backend", ["simulated", "gloo"])
@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
@pytest.mark.parametrize("sizes", [{"dp": 2}, {"tp": 2}, {"dp": 2, "tp": 2}])
def test_attributes_and_subclasses_are_kept(ranks, sizes, compute_dtype, backend):
    def run(world):
        mesh, plan = sm.DeviceMesh(sizes), {"layers.*": "colwise_gather_output"} if "tp" in sizes else None
        model = sm.shard(Subclassed(), mesh, sm.FSDPConfig(compute_dtype=compute_dtype), tp_plan=plan)
        reference = Subclassed()
        for multiplier in (3.0, 0.5):
            model.layers[0].weight.multiplier = reference.layers[0].weight.multiplier = multiplier
            model(data(mesh.data_rank, 0, 4, 6)).sin().sum().backward()
            for rank in range(mesh.data_size):
                (reference(data(rank, 0, 4, 6)).sin().sum() / mesh.data_size).backward()
            assert_same(model, reference, rtol=1e-3, atol=1e-3)
        assert [layer.weight.calls for layer in model.layers] == [2, 2, 2]
        assert [type(layer.weight) for layer in sm.unshard(model).layers] == [nn.Parameter, Scaled, Doubling]

    ranks(run, 2 ** len(sizes), backend=backend)


class Wrapper(torch.Tensor):
    """Keeps its values in another tensor, as torchao's weights do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
        return cls(result) if func is torch.ops.aten.detach.default else result


class Uncuttable(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = block().double()
        self.sparse = nn.Parameter(torch.randn(5, 5).double().relu().to_sparse())
        self.wrapped = nn.Parameter(Wrapper(torch.randn(5).double()))

    def forward(self, x):
        x = torch.sparse.mm(self.sparse, self.block(x).double().t()).t()
        return x * self.wrapped if len(x) > 3 else x


@on_both
@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
def test_what_cannot_be_cut_stays_whole_and_gets_the_mean_gradient(ranks, compute_dtype, backend):
    def run(world):
        model, reference = Uncuttable(), Uncuttable()
        model.wrapped.inner += world.rank
        sm.shard(model, config=sm.FSDPConfig(compute_dtype=compute_dtype))
        assert "Wrapper wraps" in model.sharding_plan["wrapped"].note and "not a dense" in str(model.sharding_plan)
        assert type(model.wrapped) is Wrapper and isinstance(model.block[0].weight, sm.DTensor)
        for step in range(2):
            plain_loss(model, world.rank, step).backward()
            sum(plain_loss(reference, rank, step) / 2 for rank in range(2)).backward()
        for name in ("sparse", "wrapped"):
            ours, theirs = (getattr(each, name).grad for each in (model, reference))
            torch.testing.assert_close(ours.to_dense(), theirs.to_dense(), rtol=1e-4, atol=1e-5)
            assert ours.layout is theirs.layout
        assert_same(model.block, reference.block, rtol=1e-4, atol=1e-5)

    ranks(run, 2, backend=backend)


@pytest.mark.parametrize("name", ["sparse", "wrapped"])
@pytest.mark.parametrize("use", ["grad", "inputs", "register_hook", "register_post_accumulate_grad_hook"])
def test_nothing_sees_one_ranks_gradient_of_what_stays_whole(ranks, use, name):
    def run(world):
        model, seen = sm.shard(Uncuttable().requires_grad_(use != "register_hook")), []
        model.requires_grad_(True)
        parameter, loss = getattr(model, name), model(torch.ones(4, 5).double()).sum()
        with pytest.raises(RuntimeError, match=f"cannot shard '{name}'"):
            if use == "grad":
                torch.autograd.grad(loss, [parameter, model.block[0].weight])
            elif use == "inputs":
                loss.backward(inputs=[parameter])
            else:
                getattr(parameter, use)(seen.append)
                loss.backward()
        assert not seen
        sm.unshard(model)
        torch.autograd.grad(model(torch.ones(4, 5).double()).sum(), [parameter])

    ranks(run, 2)


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_quantised_layers_beside_trained_ones(ranks, library):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 64), nn.Linear(64, 64, bias=False).requires_grad_(False), nn.Linear(64, 1))
        if library == "torchao":
            quantization = pytest.importorskip("torchao.quantization")
            quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name == "1")
        else:
            model[1] = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, False, quant_type="nf4").to("cpu")
        return model

    def run(world):
        model, reference = sm.shard(build()), build()
        assert all(isinstance(part, sm.DTensor) for part in model[1].parameters())
        model(data(world.rank, 0).float()).sum().backward()
        sum(reference(data(rank, 0).float()).sum() / 2 for rank in range(2)).backward()
        assert_same(model[::2], reference[::2])

    build()
    ranks(run, 2)


@everywhere
@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}])
def test_sync_batch_norm_is_batch_norm_of_the_joined_batch(ranks, options, backend):
    def run(world):
        torch.manual_seed(0)
        layers = [nn.Conv1d(5, 3, 1), nn.BatchNorm1d(3, **options), nn.Tanh(), nn.Conv1d(3, 2, 1)]
        reference = nn.Sequential(*layers).to(device(), torch.float64)
        model = sm.FSDP(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)))
        for step in range(2):
            batches = [data(rank, step, 2 * rank, 5, 4) for rank in range(world.size)]  # the first rank's is empty
            model(batches[world.rank]).sin().sum().backward()
            (reference(torch.cat(batches)).sin().sum() / world.size).backward()
        assert_same(model, reference)
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
        torch.testing.assert_close(model.eval()(batches[1]), reference.eval()(batches[1]))

    ranks(run, 3, backend=backend)


def test_sparse_adam_is_refused_by_name(ranks):
    def run(world):
        model = sm.shard(nn.Embedding(9, 3, sparse=True))
        optimizer = torch.optim.SparseAdam(model.parameters())
        model(torch.tensor([world.rank])).sum().backward()
        with pytest.raises(RuntimeError, match=r"SparseAdam.*FSDP"):
            optimizer.step()

    ranks(run, 2)


class Timed(nn.Module):
    """Float32 tensors of its own meet its weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mix = nn.Linear(5, 5), nn.LayerNorm(5), nn.Parameter(torch.randn(2, 5, 5))
        self.recurrent = nn.GRU(5, 5)
        self.register_buffer("times", torch.linspace(0, 1, 5))

    def forward(self, x):
        x = x + self.embed(self.times) + self.norm(self.times) + self.times @ self.mix[1].T
        return self.recurrent(x)[0] + self.times * self.norm.weight


def test_under_compute_dtype_float32_operands_are_cast_where_they_would_raise(ranks):
    def run(world):
        model, reference = pair(Timed, dtype=torch.float32, compute_dtype=torch.bfloat16)
        output = model(data(0, 0).float())
        assert output.dtype is torch.float32  # the last product does not raise, so it is not cast
        torch.testing.assert_close(output, reference(data(0, 0).float()), rtol=0.05, atol=0.05)
        output.sum().backward()
        assert all(p.grad is not None for p in model.parameters())

    ranks(run, 2)


def test_a_compiled_block_casts_its_operands_too(ranks):
    def run(world):
        model, reference = pair(lambda: nn.Sequential(block(), block()), compute_dtype=torch.float32)
        model[0].register_forward_hook(lambda module, args, output: output.double())
        model[1].compile(backend="aot_eager")
        train(model, reference, rtol=1e-4, atol=1e-5, check_dtype=False)

    ranks(run, 2, backend="gloo")
