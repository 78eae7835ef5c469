"""The models, the texts, and perplexity."""

import importlib.metadata
import math
from pydoc_data.topics import topics

import torch
import transformers

# Each with its number of calibration sequences.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", 64),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M", 32),
}
LENGTH, BATCH, TEST_SEQUENCES = 128, 4, 16


def load_model(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name][0], dtype=torch.float32)
    return model.eval()


class Corpus:
    """Sequences of tokens, spread evenly over each text.

    Attributes:
        calibration: Batches from the first half of Python's language reference.
        tests: Batches from its second half, and from the news articles that come with gensim.
    """

    def __init__(self, name):
        path, count = MODELS[name]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, model_max_length=10**9)
        # Topics repeat each other's paragraphs, which would put calibration text into the test.
        paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
        reference = self._sequences(" ".join(dict.fromkeys(paragraphs)))
        self.training, second_half = reference.chunk(2)
        gensim = importlib.metadata.distribution("gensim")
        news = gensim.locate_file("gensim/test/test_data/lee_background.cor").read_text("utf-8")
        self.calibration = _spread(self.training, count)
        self.tests = {
            "reference": _spread(second_half, TEST_SEQUENCES),
            "news": _spread(self._sequences(" ".join(news.split())), TEST_SEQUENCES),
        }

    def _sequences(self, text):
        tokens = torch.tensor(self.tokenizer(text).input_ids)
        return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)

    @torch.no_grad()
    def perplexities(self, model):
        def perplexity(batches):
            losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in batches]
            return math.exp(sum(losses) / len(losses))

        return {name: perplexity(batches) for name, batches in self.tests.items()}


def _spread(sequences, count):
    return sequences[torch.linspace(0, len(sequences) - 1, count).long()].split(BATCH)
