"""The plain code blocks of the README and the manual run. Those with `>>>` are doctests."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import maskgrad as mg

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(?!>>>)(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


def distributed_names():
    return {"model": mg.prune(nn.Linear(2, 2), mg.at[0]), "fresh": nn.Linear(2, 2)}


def framework_names():
    import lightning
    import transformers

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    return {
        "lightning": lightning,
        "module": Module(),
        "loader": torch.utils.data.DataLoader(torch.ones(2, 2)),
        "transformers": transformers,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "model": transformers.GPT2LMHeadModel(config),
        "arguments": transformers.TrainingArguments("run", max_steps=1, use_cpu=True),
        "rows": [{"input_ids": [1, 2], "labels": [1, 2]}],
        "network": mg.prune(nn.Linear(2, 2), mg.at[0]),
        "example": torch.ones(1, 2),
    }


def units_names():
    import transformers

    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    return {
        "AutoModelForImageClassification": SimpleNamespace(from_pretrained=lambda name: model),
        "loader": [(torch.randn(2, 3, 16, 16), torch.tensor([0, 1]))],
    }


def language_names():
    from tests.oneshot.models import IDS, language_model

    model = language_model("gpt2", num_hidden_layers=1)
    return {
        "AutoModelForCausalLM": SimpleNamespace(from_pretrained=lambda name: model),
        "batches": IDS,
    }


# What these pages take the reader to have.
READERS_NAMES = {
    "distributed.md": distributed_names,
    "frameworks.md": framework_names,
    "language-models.md": language_names,
    "units.md": units_names,
}


@pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
    "ignore:torch.distributed is (disabled|unavailable)",
    "ignore:TypedStorage is deprecated",
)
@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "mg": mg, "folder": "saved", **READERS_NAMES.get(page, dict)()}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), names)
    # A model that has been shrunk has no masks left.
    if page == "README.md":
        assert names["report"].error < 0.1
    else:
        assert Path("small.onnx").exists() if page == "units.md" else mg.masks(names["model"])
