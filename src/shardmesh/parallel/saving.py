"""`save_pretrained` of a sharded model. transformers' own would delete a folder's old files, and then fail."""

from typing import Any

from torch import nn

from shardmesh._forward import StandIn

_METHOD = "save_pretrained"


class SavePretrained(StandIn):
    """Exports the module, as `sm.export` does."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        from shardmesh.integrations.exporting import save_pretrained

        save_pretrained(self.module, *args, **kwargs)


def take_over_saving(model: nn.Module) -> None:
    for module in model.modules():
        if callable(getattr(type(module), _METHOD, None)):
            SavePretrained(module, _METHOD)


def give_back_saving(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(stand_in := vars(module).get(_METHOD), SavePretrained):
            stand_in.remove()
