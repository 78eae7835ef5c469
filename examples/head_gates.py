"""Learn one gate for each attention head of distilbert, and remove the half that matters least.

The gates learn from the model's own answers, so no labels are needed. It downloads the model, and
needs `maskgrad[transformers]`.
"""

import copy
import itertools
import random

import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import maskgrad as mg

SUBJECTS = ["the film", "this story", "her acting", "the ending", "his new comedy", "the music"]
VERBS = ["is", "is not", "is never", "turns out", "is far from", "seems dull but is"]
VERDICTS = ["moving", "tedious", "a delight", "a mess", "clever", "forgettable", "fresh", "flat"]


def main(name="distilbert/distilbert-base-uncased-finetuned-sst-2-english", steps=60):
    dense = AutoModelForSequenceClassification.from_pretrained(name).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [" ".join(words) for words in itertools.product(SUBJECTS, VERBS, VERDICTS)]
    random.Random(0).shuffle(texts)
    held_out, texts = tokenizer(texts[:96], padding=True, return_tensors="pt"), texts[96:]
    example = dict(tokenizer(texts[:2], padding=True, return_tensors="pt"))

    units, gated = mg.Units(dense, example, kinds=["heads"]), copy.deepcopy(dense)
    gates = mg.add_gates(gated, lambda ones: mg.gates.HardConcrete(ones, init=2.0), units=units)
    for gate in gates.values():
        gate.train()  # The gates draw noise, while dropout stays off.
    optimizer = torch.optim.Adam(gates.parameters(), lr=0.1)
    for step in range(steps):
        batch = tokenizer(random.Random(step).sample(texts, 16), padding=True, return_tensors="pt")
        loss = F.mse_loss(gated(**batch).logits, dense(**batch).logits) + 0.01 * mg.penalty(gated)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    scores = {group: gate.logits.detach() for group, gate in gates.items()}
    for group, logits in scores.items():
        print(f"{group}: heads from best to worst {logits.argsort(descending=True).tolist()}")
    expected, errors = dense(**held_out).logits, {}
    for title, sign in (("weakest", 1), ("strongest", -1)):
        keep = units.select({group: sign * s for group, s in scores.items()}, 0.5, "global")
        small = mg.shrink(mg.prune(copy.deepcopy(dense), keep=keep), example)
        logits = small(**held_out).logits
        errors[title] = ((logits - expected).norm() / expected.norm()).item()
        agreement = (logits.argmax(1) == expected.argmax(1)).float().mean()
        print(f"Without the {title} half: {agreement:.0%} of the held-out answers stay the same.")
    return errors


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
