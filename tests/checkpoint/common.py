"""A small model with every awkward shape, the ways to shard it, and exact comparison of training states."""

import torch
from torch import nn

import shardmesh as sm

PLAN = {"up": "colwise", "down": "rowwise", "embedding": "embedding_rowwise"}


class Net(nn.Module):
    def __init__(self, hidden=7, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(11, 5)
        self.up, self.drop, self.down = nn.Linear(5, hidden), nn.Dropout(dropout), nn.Linear(hidden, 5)
        self.gate = nn.Linear(5, 1)
        self.scale = nn.Parameter(torch.randn(()))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(5))
        self.register_buffer("speeds", torch.arange(5.0).cos(), persistent=False)

    def forward(self, tokens):
        x = self.embedding(tokens) * self.speeds + self.offset
        x = x + self.down(self.drop(self.up(x).tanh())) * self.gate(x) * self.scale
        return self.head(x)


def shard(model, axes=None, strategy="full", plan=PLAN):
    """Tensor parallelism over the axis "tp", and FSDP over the others."""
    mesh = sm.DeviceMesh(axes or {"dp": -1})
    if "tp" in mesh.names:
        sm.parallelize(model, mesh["tp"], plan)
    data = tuple(name for name in mesh.names if name != "tp")
    return sm.FSDP(model, sm.FSDPConfig(strategy=strategy), mesh[data]) if data else model


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, steps):
    """The batches come from the default generator, so a resumed run needs its state."""
    part = model.mesh.group() if isinstance(model, sm.FSDP) else None
    for _ in range(steps):
        tokens = torch.randint(11, (4, 3, 2))[part.rank if part else 0].to(model.offset.device)
        whole(model(tokens)).sin().mean().backward()
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()
            each.zero_grad()


def whole(value):
    return value.full_tensor() if isinstance(value, sm.DTensor) else value


def gathered(value):
    if isinstance(value, torch.Tensor):
        return whole(value.detach()).cpu().clone()
    if isinstance(value, dict):
        return {key: gathered(item) for key, item in value.items()}
    return [gathered(item) for item in value] if isinstance(value, list | tuple) else value


def snapshot(model, optimizer=None):
    return gathered({"model": model.state_dict(), "optimizer": optimizer and optimizer.state_dict()})


def assert_equal(actual, expected, where=""):
    """Bit for bit, with equal dtypes."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            assert_equal(*pair, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, where


def save_trained(world, path, axes=None, strategy="full", seed=0):
    model = shard(net(seed), axes, strategy)
    optimizer = adamw(model)
    train(model, optimizer, 2)
    sm.save(path, model, optimizer, {"seed": seed})
    return snapshot(model, optimizer)


def load_plain(path):
    model = net(99)
    optimizer = adamw(model)
    sm.load(path, model, optimizer)
    return snapshot(model, optimizer)
