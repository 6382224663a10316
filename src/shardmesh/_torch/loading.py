"""What `load_state_dict` would run, besides copying tensors."""

from torch import nn


def customises_loading(module: nn.Module) -> bool:
    """Whether this module, without its children, has a hook or an override that `load_state_dict` calls."""
    cls = type(module)
    return (
        bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
        or cls._load_from_state_dict is not nn.Module._load_from_state_dict
        or cls.load_state_dict is not nn.Module.load_state_dict
    )
