import pytest
import torch


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A folder for each of `support.MODELS`."""
    from tests.quantised.support import MODELS

    paths = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(paths[name])
    return paths


@pytest.fixture(autouse=True)
def uncompiled():
    """Both libraries compile some of their functions, which would take minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield
