"""What a stored object should do, as plain data, and comparing that with what its release did."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

import maskgrad as mg

DATA = Path(__file__).parents[1] / "data"
RELEASES = ["0.1", "0.2"]


def numbers(*shape):
    """Inputs that depend on no random number generator."""
    return torch.arange(torch.Size(shape).numel()).square().double().sin().float().view(shape)


def optimizer_for(parameters):
    # Decay moves whatever is not held. The large eps keeps rounding errors from being amplified.
    return torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1, eps=1e-3)


def output_of(model, x):
    output = model(x)
    return output[0] if isinstance(output, tuple) else output


def train(model, x, optimizer, schedule=None, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        output = output_of(model, x)
        nn.functional.mse_loss(output, numbers(*output.shape)).backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()


def snapshot(model, x):
    return flat(
        {"output": output_of(model, x), "masks": mg.masks(model), "state": model.state_dict()}
    )


def trained_on(model, x, optimizer=None, schedule=None):
    """The model as it is, and after enough steps for a schedule to change its masks."""
    result = {"loaded": snapshot(model, x)}
    train(model, x, optimizer or optimizer_for(model.parameters()), schedule, steps=4)
    result["trained"] = snapshot(model, x)
    if schedule is not None:
        result["schedule"] = {"density": schedule.density, "state": schedule.state_dict()}
    return result


def flat(value, path=""):
    """Nested results as one table that JSON can hold. A mask is a string of digits."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (flat(item, f"{path}/{key}".lstrip("/")) for key, item in items)
        return {key: leaf for part in parts for key, leaf in part.items()}
    if isinstance(value, torch.Tensor):
        values = value.flatten().tolist()
        if value.dtype == torch.bool:
            values = "".join(str(int(bit)) for bit in values)
        elif value.is_floating_point():
            values = [float(f"{number:.7g}") for number in values]
        return {f"{path} {list(value.shape)}": values}
    return {path: value}


def stored(folder):
    """The release and the name of each file that some release has in this folder."""
    return [(r, file.stem) for r in RELEASES for file in sorted(DATA.glob(f"{r}/{folder}/*"))]


def assert_as_released(release, name, result):
    """Later releases may report more, and may round differently."""
    result = flat(result)
    for key, expected in json.loads((DATA / release / "expected.json").read_text())[name].items():
        if isinstance(expected, list) and expected and isinstance(expected[0], float):
            got, expected = {key: torch.tensor(result[key])}, {key: torch.tensor(expected)}
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
        else:
            assert result[key] == expected, key
