"""The tests of this folder run on the device that `MASKGRAD_TEST_DEVICE` names, such as `cuda`.

Without it, `test_simulated.py` runs them on `sim`, in a process of their own.
"""

import os

import pytest
import torch

NAME = os.environ.get("MASKGRAD_TEST_DEVICE")

if NAME == "sim":
    import tests.accelerator.simulated_device  # noqa: F401
else:
    # Importing it, as the search for docstring examples would, changes the process for good.
    collect_ignore = ["simulated_device.py", "test_log.py"]
    if not NAME:
        collect_ignore += ["test_features.py", "test_held.py"]


@pytest.fixture
def device():
    return torch.empty(0, device=NAME).device
