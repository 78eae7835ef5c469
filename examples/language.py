"""A pretrained language model and real text, for the examples that prune or fine-tune one.

The default text is the language reference that Python ships for `help()`, by the Python Software
Foundation under the PSF licence.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(description, length, count, arguments=None):
    """Return the model that the command line names, and `count` shuffled rows of tokens."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's reference")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text("utf-8") if options.text else reference()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < length * count:
        parser.error(f"--text: has {len(tokens)} tokens, expected at least {length * count}")
    rows = tokens.unfold(0, length, length)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return model.eval(), rows[torch.randperm(len(rows))[:count]]


def block_weights(model):
    """The names of the matrices in the transformer blocks."""
    path, blocks = next(
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    )
    return [name for name, weight in blocks.named_parameters(path) if weight.ndim == 2]


def loss(model, tokens):
    logits = model(tokens, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def perplexity(model, rows):
    return math.exp(sum(loss(model, row[None]) for row in rows) / len(rows))


def reference():
    # Topics repeat each other's paragraphs, which would put held-out text into the training set.
    paragraphs = (" ".join(part.split()) for t in topics.values() for part in t.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))
