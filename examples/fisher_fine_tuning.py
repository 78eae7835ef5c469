"""FISH mask (Sung et al., 2021): fine-tune the 0.1% of weights with most Fisher information."""

import copy
from functools import partial

import language
import torch
from rich.progress import track

import maskgrad as mg


def main(arguments=None, density=0.001):
    torch.manual_seed(0)
    pretrained, rows = language.load(__doc__, length=64, count=96, arguments=arguments)
    train, held_out = rows[:80], rows[80:]
    names = language.block_weights(pretrained)
    perplexities = {"pretrained": language.perplexity(pretrained, held_out)}
    print(f"pretrained   perplexity {perplexities['pretrained']:.1f}")

    examples = train[:16].split(1)
    candidates = {
        "Fisher": mg.scores.fisher(pretrained, partial(language.loss, pretrained), examples, names),
        "random": mg.scores.random(pretrained, names),
    }
    for method, scores in candidates.items():
        chosen = mg.select(scores, density=density, min_density=0)
        model = mg.pack(mg.train_only(copy.deepcopy(pretrained), chosen))
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trainable, lr=3e-3)
        for tokens in track(train.split(4), method, transient=True):
            optimizer.zero_grad()
            language.loss(model, tokens).backward()
            optimizer.step()
        perplexity, count = language.perplexity(model, held_out), sum(map(torch.numel, trainable))
        print(f"{method} mask  perplexity {perplexity:.1f}, with {count:,} trained weights")
        perplexities[method] = perplexity
    return perplexities


if __name__ == "__main__":
    main()
