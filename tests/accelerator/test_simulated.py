import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif("MASKGRAD_TEST_DEVICE" in os.environ, reason="a device has been named")
@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device is built for Linux")
@pytest.mark.skipif(not shutil.which("g++"), reason="the simulated device needs a C++ compiler")
def test_this_folder_on_the_simulated_device():
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", folder]
    environment = os.environ | {"MASKGRAD_TEST_DEVICE": "sim"}
    result = subprocess.run(
        command, cwd=folder.parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
