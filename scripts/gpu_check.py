"""Runs the feature tests on this machine's accelerator, then prints benchmark tables to paste."""

import argparse
import os
import subprocess
import sys

import torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default, the accelerator that torch finds")
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    device = parser.parse_args().device or (found and found.type)
    if not device:
        sys.exit(
            f"torch {torch.__version__} finds no CUDA or MPS device. Install a build for yours."
        )
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    # The tuned kernels are for the CPU, so nothing here has to import Numba.
    environment = os.environ | {"MASKGRAD_TEST_DEVICE": device, "MASKGRAD_BACKEND": "torch"}
    commands = [
        ["pytest", "-q", "tests/accelerator"],
        ["benchmarks.freezing", "--device", device],
        ["benchmarks.speed", "--device", device, "--no-downloads", "--no-compile"],
    ]
    failed = []
    for command in commands:
        print(f"\n## {command[0]} on {name}, torch {torch.__version__}\n", flush=True)
        if subprocess.run([sys.executable, "-m", *command], env=environment).returncode:
            failed.append(command[0])
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
