"""Make a pretrained sentence encoder faster with one call, and test it on a search task.

The text is the language reference that Python ships. The task is to find the second half of a
paragraph from its first half, among paragraphs that `mg.compress` never saw.
"""

import language
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import maskgrad as mg


def main(name="sentence-transformers/all-MiniLM-L6-v2", speedup=1.5, minutes=0.5, queries=200):
    torch.manual_seed(0)
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    paragraphs = [words for line in language.reference().splitlines() if (words := line.split())]
    tests = [words for words in paragraphs[::2] if len(words) >= 30][:queries]

    def batches(texts):
        options = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
        texts = [" ".join(words) for words in texts]
        return [tokenizer(texts[at : at + 16], **options) for at in range(0, len(texts), 16)]

    def embed(model, texts):
        sums = [(model(**b)[0] * b["attention_mask"][..., None]).sum(1) for b in batches(texts)]
        return F.normalize(torch.cat(sums))

    def accuracy(model):
        starts = embed(model, [words[: len(words) // 2] for words in tests])
        ends = embed(model, [words[len(words) // 2 :] for words in tests])
        return ((starts @ ends.T).argmax(1) == torch.arange(len(tests))).float().mean()

    inputs = batches([words for words in paragraphs[1::2] if len(words) >= 12])
    report = mg.compress(model, inputs, speedup=speedup, minutes=minutes, evaluate=accuracy)
    print(report)
    print("Accuracy: {:.1%} before, {:.1%} after.".format(*report.evaluation))
    return report


if __name__ == "__main__":
    main()
