"""The pretrained models, their unlabelled inputs, and their quality on other data.

The data folder holds `sst2-{train,dev,test}.tsv.gz` (a sentence, a tab, and 0 or 1),
`wikitext2-{valid,test}.txt.gz`, and `imagenet-sample.zip` (one image for each class, named by its
index).
"""

import gzip
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Task(NamedTuple):
    model: torch.nn.Module
    inputs: list
    quality: Callable[[torch.nn.Module], float]
    unit: str


def sentences(data, *parts):
    texts = (gzip.decompress((data / f"sst2-{part}.tsv.gz").read_bytes()) for part in parts)
    rows = [line.rsplit("\t", 1) for text in texts for line in text.decode().splitlines()]
    return [text for text, _ in rows], torch.tensor([int(label) for _, label in rows])


def tokenized(name, texts, batch=16):
    """Batches of sentences of similar length, and the order that they put the sentences in."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    lengths = torch.tensor([len(ids) for ids in tokenizer(texts).input_ids])
    groups = list(lengths.argsort(stable=True).split(batch))
    # Speed is measured on the first batch, so that one has the median length.
    groups.insert(0, groups.pop(len(groups) // 2))
    batches = [
        dict(tokenizer([texts[i] for i in group], padding=True, return_tensors="pt"))
        for group in groups
    ]
    return batches, torch.cat(groups)


def accuracy(outputs, labels):
    return 100 * (torch.cat([x.argmax(-1) for x in outputs]) == labels).float().mean().item()


def sst2(data):
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(SST2)
    texts, labels = sentences(data, "dev", "test")
    tests, order = tokenized(SST2, texts, 32)
    inputs, _ = tokenized(SST2, sentences(data, "train")[0])
    return Task(
        model, inputs, lambda m: accuracy((m(**b).logits for b in tests), labels[order]), "%"
    )


def images(data, mean, std):
    """The central 224 pixels of the even classes' images, and the odd ones' with their labels."""
    from PIL import Image

    with zipfile.ZipFile(data / "imagenet-sample.zip") as archive:
        names = [name for name in archive.namelist() if Path(name).stem.isdigit()]
        names.sort(key=lambda name: int(Path(name).stem))
        pixels = np.stack([Image.open(archive.open(name)).convert("RGB") for name in names])
    x = torch.from_numpy(pixels[:, 16:240, 16:240]).permute(0, 3, 1, 2).contiguous().float()
    x.div_(255).sub_(torch.tensor(mean)[:, None, None]).div_(torch.tensor(std)[:, None, None])
    even = x[::2][torch.randperm(500, generator=torch.Generator().manual_seed(0))]
    return even, x[1::2].clone(), torch.arange(1, 1000, 2)


def resnet18(data):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    even, odd, labels = images(data, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return Task(model.eval(), even.split(8), lambda m: accuracy(map(m, odd.split(10)), labels), "%")


def vit(data):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    even, odd, labels = images(data, (0.5,) * 3, (0.5,) * 3)
    return Task(
        model, even.split(2), lambda m: accuracy((m(x).logits for x in odd.split(4)), labels), "%"
    )


def distilgpt2(data):
    return _language_model(data, "distilbert/distilgpt2", 1024, 64)


def smollm2(data):
    """Few inputs, since this row is for the memory, which is set by the model and one batch."""
    return _language_model(data, "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 8)


def _language_model(data, name, train_count, test_count):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def sequences(part, count):
        text = gzip.decompress((data / f"wikitext2-{part}.txt.gz").read_bytes()).decode()
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        rows = ids[: len(ids) // 128 * 128].view(-1, 128)
        return rows[torch.linspace(0, len(rows) - 1, count).long()]

    def perplexity(model):
        losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in tests]
        return math.exp(sum(losses) / len(losses))

    tests, rows = sequences("test", test_count).split(4), sequences("valid", train_count)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return Task(
        model, [{"input_ids": ids, "use_cache": False} for ids in rows.split(4)], perplexity, ""
    )


def _news_like(data, part):
    """WikiText's sentences, which unlike SST-2's have capitals and names."""
    text = gzip.decompress((data / f"wikitext2-{part}.txt.gz").read_bytes()).decode()
    found = [s.strip() + " ." for line in text.splitlines() for s in line.split(" . ")]
    return [s for s in found if 40 < len(s) < 250 and "=" not in s and "<unk>" not in s]


def bert_ner(data):
    """The F1 score of the tokens that get an entity's label, with the original's as the truth."""
    from transformers import AutoModelForTokenClassification

    name = "dslim/bert-base-NER"
    model = AutoModelForTokenClassification.from_pretrained(name)
    tests, _ = tokenized(name, _news_like(data, "test")[::8][:320])

    def labels(model):
        return torch.cat([model(**b).logits.argmax(-1)[b["attention_mask"] > 0] for b in tests])

    def f1(model):
        found = labels(model)
        hits = ((found == expected) & (expected > 0)).sum()
        return 200 * hits.item() / ((found > 0).sum() + (expected > 0).sum()).item()

    with torch.no_grad():
        expected = labels(model)
    return Task(model, tokenized(name, _news_like(data, "valid"), 8)[0], f1, "% F1")


def minilm(data):
    """The mean cosine similarity of the sentence embeddings with the original's."""
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name)
    tests, _ = tokenized(name, _news_like(data, "test")[::4][:640])

    def embeddings(model):
        return torch.cat([(model(**b)[0] * b["attention_mask"][..., None]).sum(1) for b in tests])

    with torch.no_grad():
        expected = embeddings(model)
    return Task(
        model,
        tokenized(name, _news_like(data, "valid"))[0],
        lambda m: 100 * F.cosine_similarity(embeddings(m), expected).mean().item(),
        "% cosine",
    )
