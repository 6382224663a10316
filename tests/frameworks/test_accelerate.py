"""accelerate against itself in one process, with the same global batch."""

from tests.frameworks.compare import assert_same
from tests.frameworks.conftest import MESHES


def test_a_loop(run, alone, mesh, tmp_path):
    assert_same(run("accelerate.loop", mesh, tmp_path), alone("accelerate.loop"))


def test_mixed_precision(run, alone, tmp_path):
    results = run("accelerate.loop", MESHES["dp-tp"], tmp_path, "bf16")
    assert_same([result["log"] for result in results], alone("accelerate.loop", "bf16")["log"], 2e-2)
    assert results[0]["log"][0][0] != alone("accelerate.loop")["log"][0][0]


def test_resuming_on_another_mesh(run, alone, tmp_path):
    run("accelerate.loop", MESHES["dp"], tmp_path)
    expected = alone("accelerate.loop")
    results = run("accelerate.loop", MESHES["dp-tp"], tmp_path, checkpoint=tmp_path / "state")
    assert_same(results, expected | {"log": expected["log"][1:]})


def test_loaders_follow_the_data_rank(run, mesh):
    results = run("accelerate.loaders", mesh)
    assert [result.pop("is main") for result in results] == [True] + [False] * (len(results) - 1)
    distinct = {result["data rank"]: result for result in results}
    assert len(distinct) == mesh.get("dp", 1)
    assert all(result == distinct[result["data rank"]] for result in results)
    for key, count in (("shuffled", 8), ("part", 4)):
        assert sorted(item for result in distinct.values() for item in result[key]) == list(range(count))
    assert all(result["stream"] == list(range(7)) and result["triggered"] for result in results)


def test_what_cannot_be_honoured_is_refused(run):
    run("accelerate.refusals", MESHES["dp"])
