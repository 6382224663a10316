"""The pytest plug-in. `pytest -m cuda` runs on the emulated device, unless PyTorch is built for a real one."""

import os
from contextlib import ExitStack

import pytest

from tests.emulated_cuda import activation, library, reports


def _selects_only_cuda(expression):
    return expression == "cuda" or expression.startswith("cuda and ")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if _selects_only_cuda(early_config.known_args_namespace.markexpr) and not library.obstacle():
        library.build()
        activation.activate()


def pytest_configure(config):
    if activation.is_active():
        stack = ExitStack()
        stack.enter_context(reports.fault_log())
        config.add_cleanup(stack.close)


def pytest_report_header():
    return "cuda: an emulated device, not a GPU" if activation.is_active() else None


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda") or activation.is_active():
        return
    import torch  # This module is loaded first, to activate the device.

    if torch.cuda.is_available():
        return
    if not _selects_only_cuda(item.config.option.markexpr):
        pytest.skip("needs a GPU: `pytest -m cuda` runs it on an emulated one")
    if os.environ.get("CI"):
        pytest.fail(f"CI must run the GPU tests, but {library.obstacle()}", pytrace=False)
    pytest.skip(library.obstacle())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if activation.is_active() and (faults := reports.take_faults()):
        if report.failed:
            report.sections.append(("faults on the emulated GPU", faults))
        else:
            report.outcome, report.longrepr = "failed", f"The emulated GPU found faults:\n{faults}"
    return report
