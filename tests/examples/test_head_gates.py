"""The example on gates for heads, with a tiny model of which half the heads hardly matter."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")


def test_the_gates_find_the_heads_that_matter(example, tmp_path):
    script = example("head_gates")
    words = " ".join([*script.SUBJECTS, *script.VERBS, *script.VERDICTS]).split()
    vocabulary = {word: place for place, word in enumerate(["<pad>", *sorted(set(words))])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(tmp_path)
    sizes = {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 16, "initializer_range": 0.4}
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), **sizes)
    model = transformers.DistilBertForSequenceClassification(config)
    with torch.no_grad():
        for layer in model.distilbert.transformer.layer:
            layer.attention.out_lin.weight[:, 4:12] *= 0.01
    model.save_pretrained(tmp_path)
    errors = script.main(tmp_path, steps=40)
    assert errors["weakest"] < 0.1 * errors["strongest"]
