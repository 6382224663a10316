"""Runs the code in the manual and the examples, and checks the manual's links."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import shardmesh as sm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
            yield pytest.param(code, id=f"{page.stem}-{number}")


def execute(world, code):
    exec(compile(code, "<manual>", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("code", list(blocks()))
def test_code_in_the_manual(ranks, code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code.replace(HUB_MODEL, str(model_folder))
    if "sm.init(" in code or ("init_process_group(" in code and "spawn(" not in code):
        ranks(execute, 2, code, backend=None)
    else:
        execute(None, code)


def run_example(world, name, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(name, run_name="__main__")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_examples(ranks, example, model_folder, tmp_path):
    size = int(re.search(r"--nproc-per-node (\d)", example.read_text())[1])
    ranks(run_example, size, str(example), [str(model_folder), str(tmp_path)], backend=None)
    assert (tmp_path / "adapter_model.safetensors").exists() == (example.stem == "lora")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in sm.__all__ if not re.search(rf"\bsm\.{name}\b", text)] == []
