"""Facts shared as JSON, and exceptions raised on every rank."""

import errno
import json

import pytest

import shardmesh as sm
from shardmesh.comm import agreement


@pytest.mark.parametrize("backend", ["simulated", "shm"])
@pytest.mark.parametrize("length", [1, 118, 119, 5000])
def test_values_of_any_length_are_shared(ranks, backend, length):
    def run(world):
        value = "x" * (length if world.rank else 1)
        calls = agreement.all_gather_json, agreement.gather_json, agreement.broadcast_json
        return [call(world, "facts", value) for call in calls] + [agreement.broadcast_json(world, "facts", value, 1)]

    both = ["x", "x" * length]
    assert ranks(run, 2, backend=backend) == [[both, both, "x", both[1]], [both, [], "x", both[1]]]


def test_one_ranks_exception_is_raised_on_all_and_the_group_stays_open(ranks):
    def run(world):
        with pytest.raises(ZeroDivisionError) as caught, agreement.raising_together(world, "dividing"):
            print(1 / (world.rank - 1))
        return getattr(caught.value, "__notes__", None), agreement.on_first(world, "next", lambda: world.rank + 7)

    told = ["Raised on rank 1, in dividing."], 7
    assert ranks(run, 3) == [told, (None, 7), told]


class Fussy(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("name"), KeyError),
        (OSError(errno.ENOENT, "No such file", "a b"), FileNotFoundError),
        (sm.PeerLostError("gone", peer=3), sm.PeerLostError),
        (TypeError(object), TypeError),
        (Fussy(1, 2), ValueError),
    ],
)
def test_an_exception_keeps_its_class_text_and_attributes(error, kind):
    copy = agreement.rebuild_error(json.loads(json.dumps(agreement.describe_error(error))))
    assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_a_description_names_only_exceptions():
    description = {"classes": [["builtins", "print"]], "text": "hello", "arguments": ["hello"], "attributes": {}}
    assert repr(agreement.rebuild_error(description)) == "RuntimeError('print: hello')"
