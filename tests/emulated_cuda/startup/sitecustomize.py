"""Python runs this at start-up when its folder is on PYTHONPATH, which is how child processes get the device."""

from tests.emulated_cuda.activation import activate

activate()
