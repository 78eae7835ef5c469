"""What importing the package does."""

import pickle
import subprocess
import sys

import pytest
import torch

import maskgrad as mg


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_installs_no_hook_and_loads_nothing_heavy():
    run_python("""
import sys, torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
before = set(sys.modules)
import maskgrad
tables = [table for name, table in vars(module).items() if name.startswith("_global_")]
assert not any([_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *tables])
loaded = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert loaded <= {"maskgrad", "numpy", "torch"}, loaded
assert "torch._dynamo" not in sys.modules
""")


@pytest.mark.parametrize("first_use", ["unpickling", "a closure"])
def test_the_first_use_in_a_process(first_use, tmp_path):
    path = tmp_path / "layer.pickle"
    path.write_bytes(pickle.dumps(mg.freeze(torch.nn.Linear(2, 1), mg.at[0, 0], value=3.0)))
    run_python(f"""
import pickle, torch
if {first_use == "a closure"}:
    import maskgrad as mg
    layer = torch.nn.Linear(2, 1)
else:
    layer = pickle.load(open({str(path)!r}, "rb"))
    # These must not overwrite the library's hooks, though torch numbers them from zero again.
    for _ in range(50):
        layer.register_forward_pre_hook(lambda *_: None)

def closure():
    if {first_use == "a closure"}:
        mg.freeze(layer, mg.at[0, 0], value=3.0)
    layer(torch.ones(2)).backward()

torch.optim.SGD(layer.parameters(), lr=0.5, weight_decay=1.0).step(closure)
assert layer.weight[0, 0] == 3 and layer.weight.grad.tolist() == [[0, 1]]
""")
