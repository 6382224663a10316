"""Tells torch.distributed of the backend "shardmesh".

`import torch` runs this as an entry point, in every program, so it loads nothing until the backend is asked for. It may
be reached while torch or shardmesh is half imported, so it has no imports at the top.
"""


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        from shardmesh._torch.distributed import hide_plugin

        dist.Backend.register_backend("shardmesh", _create, extended_api=True, devices=["cpu", "cuda"])
        hide_plugin("shardmesh")


def _create(options: object, backend_options: object) -> object:
    from shardmesh.integrations.torch_backend import create

    return create(options, backend_options)
