import torch


def assert_same(results, expected, tolerance=1e-4):
    """Every rank's result has the entries of one process's."""
    for result in results:
        _assert_same(result, expected, tolerance, "result")


def _assert_same(actual, expected, tolerance, where):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            _assert_same(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            _assert_same(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(expected, str):
        assert actual == expected, where
    else:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance / 10,
            check_dtype=False,
            msg=lambda text: f"{where}: {text}",
        )
