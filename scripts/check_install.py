"""Install a wheel, and the committed tree from its git URL, and run the README's example on each.

Both go into clean environments outside the checkout, with the required dependencies alone.
Arguments are passed on to pip, to pin torch.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MISSING_EXTRAS = """
import importlib, importlib.resources
assert (importlib.resources.files("maskgrad") / "py.typed").is_file()
open("edges.mtx", "w").write("%%MatrixMarket matrix coordinate real general\\n1 1 1\\n1 1 1\\n")
for extra, use in {
    "plot": lambda: mg.plot(model),
    "scipy": lambda: mg.Connections.read("edges.mtx"),
    "lightning": lambda: importlib.import_module("maskgrad.integrations.lightning"),
    "transformers": lambda: importlib.import_module("maskgrad.integrations.transformers"),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"maskgrad[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
"""


def check(requirement, example):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = [Path(folder, "bin", "python"), "-I"]
        install = ["-m", "pip", "install", "--quiet", "--no-compile", requirement, *sys.argv[1:]]
        subprocess.run([*python, *install], check=True)
        subprocess.run([*python, "-c", example + MISSING_EXTRAS], check=True, cwd=folder)
    print(f"The example runs from {requirement}")


def main():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    with tempfile.TemporaryDirectory() as wheels:
        build = ["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", wheels, ROOT]
        subprocess.run([sys.executable, *build], check=True)
        check(next(Path(wheels).glob("*.whl")), example)
    check(f"git+{ROOT.as_uri()}", example)


if __name__ == "__main__":
    main()
