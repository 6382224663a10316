"""The public names."""

import ast
from pathlib import Path

import pytest

import shardmesh as sm


def test_editors_see_the_names_that_programs_do():
    source = ast.parse(Path(sm.__file__).read_text())
    (block,) = [node for node in source.body if isinstance(node, ast.If)]
    seen = {alias.asname: line.module for line in block.body for alias in line.names}
    assert sorted(seen.keys() - sm._PLUG_INS.keys()) == sm.__all__ == dir(sm)
    for name, module in sm._HOMES.items():
        assert seen[name] == f"shardmesh.{module}"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'all_reduce'"):
        sm.all_reduce  # noqa: B018
