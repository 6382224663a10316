"""What shardmesh changes in PyTorch for the whole process, and for how long."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from shardmesh._torch.patches import Patch, replaced


def test_the_manual_lists_every_patch():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    section = page.split("## What changes in PyTorch\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1].strip() for line in section.splitlines() if line.startswith("|")]
    assert sorted(rows[2:]) == sorted(patch.value for patch in Patch)


class Base:
    text = "x"


def test_patches_of_one_attribute_may_end_in_any_order():
    class Owner(Base):
        pass

    with ExitStack() as first, ExitStack() as second:
        first.enter_context(replaced(Owner, "text", lambda text: f"a({text})"))
        second.enter_context(replaced(Owner, "text", lambda text: f"b({text})"))
        assert Owner.text == "b(a(x))"
        first.close()
        assert Owner.text == "b(x)"
    assert "text" not in vars(Owner)


def test_another_librarys_patch_is_kept():
    class Owner(Base):
        pass

    with replaced(Owner, "text", lambda text: f"ours({text})"):
        Owner.text = f"theirs({Owner.text})"
    assert Owner.text == "theirs(ours(x))"


PROGRAM = """
import gc, sys, types
import torch, torch._dynamo, torch.distributed as dist

def snapshot():
    '''Every function, class, descriptor and table in PyTorch's modules and classes.'''
    found = {}
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]:
        classes = [x for x in vars(module).values() if type(x) in (type, torch.autograd.function.FunctionMeta)]
        for owner in (module, *classes, torch.Tensor, torch.nn.Parameter):
            for name, value in vars(owner).items():
                if name.endswith(("_hooks", "_supported_types")) and hasattr(value, "__len__"):
                    found[owner, name] = len(value)
                elif type(value) in (types.FunctionType, classmethod, staticmethod, property, type):
                    found[owner, name] = value
    found["data", "kernel"] = torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    )
    return found

def changes():
    gc.collect()
    owners, now = {owner for owner, _ in before}, snapshot()
    return {key[1] for key in {*now, *before} if key[0] in owners and now.get(key) != before.get(key)}

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)

before, double = snapshot(), Double.apply
from shardmesh._register import register
register()
assert dist.Backend.SHARDMESH == "shardmesh" and not changes(), changes()
loaded = {name for name in sys.modules if name.startswith("shardmesh.")}
assert loaded == {"shardmesh." + name for name in ("_register", "_torch", "_torch.distributed", "_torch.patches")}

import shardmesh as sm
from shardmesh._torch.patches import Patch
sm.DTensor, sm.init()
assert not changes(), changes()
for _ in range(2):
    dist.init_process_group("shardmesh", store=dist.HashStore(), rank=0, world_size=1)
    x = sm.distribute(torch.ones(2, requires_grad=True), sm.DeviceMesh(), [sm.Shard(0)])
    patched = {"apply", "data", "kernel", "_zeropower_via_newtonschulz", "_foreach_supported_types"}
    assert changes() >= {"monitored_barrier", *patched}, changes()
    assert double(torch.ones(1)) == 2
    try:
        (double(x) + x).sum().backward()
        assert x.grad.tolist() == [3, 3]
    except RuntimeError as error:
        assert "alias of Double.apply" in str(error) and torch.__version__ >= "2.14"
    dist.destroy_process_group()
    del x
    assert not changes(), changes()
    assert [patch for patch in Patch if patch.is_installed] == [Patch.BACKEND_NAME]
"""


def test_pytorch_is_left_alone_before_and_after_use():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
