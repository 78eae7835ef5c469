"""A gene-to-pathway network from Reactome's files, which finds a synthetic signal by name.

    python examples/pathways.py ReactomePathways.gmt.gz ReactomePathwaysRelation.txt.gz

The wiring is real (reactome.org, CC0). The expression data is synthetic: noise, in which the genes
of a few known pathways are raised a little in half of the samples.
"""

import argparse
import statistics
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torch import nn

import maskgrad as mg

PLANTED = ["R-HSA-70171", "R-HSA-191273", "R-HSA-909733"]
SHIFT = 0.35
SAMPLES, HELD_OUT, BATCH, EPOCHS = 2000, 400, 100, 15
UNMEASURED = 0.05


class PathwayNetwork(nn.Module):
    """Genes feed their pathways, pathways feed their parents, and a readout sees both levels."""

    def __init__(self, members, hierarchy):
        super().__init__()
        self.members = mg.SparseLinear.from_connections(members, bias=False)
        self.hierarchy = mg.SparseLinear.from_connections(hierarchy, bias=False)
        self.readout = nn.Linear(len(members.output_names), 1)
        nn.init.zeros_(self.readout.weight)

    def activities(self, expression):
        own = self.members(expression).tanh()
        return own + self.hierarchy(own).tanh()

    def forward(self, expression):
        return self.readout(self.activities(expression)).squeeze(1)


def synthetic_expression(members):
    """A DataFrame as a lab might hand it over: its genes shuffled, and some not measured."""
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 2, SAMPLES)
    noise = generator.standard_normal((SAMPLES, len(members.input_names)), np.float32)
    frame = pd.DataFrame(noise, columns=members.input_names)
    edges = pd.DataFrame(members.edges())
    raised = sorted(set(edges.input[edges.output.isin(PLANTED)]))
    frame[raised] += (SHIFT * (labels[:, None] - 0.5)).astype(np.float32)
    return frame.sample(frac=1 - UNMEASURED, axis="columns", random_state=0), labels


def pathway_titles(path):
    """The first two columns of a GMT file are a table of titles and ids."""
    titles = pd.read_csv(path, sep="\t", header=None, usecols=[0, 1], index_col=1)
    return titles[0]


def train(model, expression, labels):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    pathway, _ = model.members.indices()
    sizes = pathway.bincount(minlength=model.members.out_features)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH):
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(expression[rows]), labels[rows]
            )
            # The group lasso leaves few pathways in use, and charges large ones more.
            squares = torch.zeros(len(sizes)).index_add(0, pathway, model.members.values.square())
            penalty = model.readout.weight.abs().sum() + (sizes * squares + 1e-8).sqrt().sum()
            optimizer.zero_grad()
            (loss + 0.006 * penalty).backward()
            optimizer.step()


def compare_with_dense(members, batch):
    """Print the cost of one Adam step of the gene layer, sparse and as a masked `nn.Linear`."""
    sparse = mg.SparseLinear.from_connections(members)
    dense = mg.prune(nn.Linear(sparse.in_features, sparse.out_features), keep=members)
    print(f"\n{'gene layer':<18}{'step':>10}{'weights, gradients, Adam state':>34}")
    for name, layer in (("SparseLinear", sparse), ("masked nn.Linear", dense)):
        optimizer = torch.optim.Adam(layer.parameters())
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            optimizer.zero_grad()
            layer(batch).square().mean().backward()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        held = [t for p in layer.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        megabytes = sum(tensor.nbytes for tensor in held) / 1e6
        print(f"{name:<18}{1000 * statistics.median(seconds):>7.1f} ms{megabytes:>31.1f} MB")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pathways", help="ReactomePathways.gmt, plain or gzipped")
    parser.add_argument("relations", help="ReactomePathwaysRelation.txt, plain or gzipped")
    paths = parser.parse_args(arguments)
    torch.manual_seed(0)
    warnings.showwarning = lambda message, *_: print(f"  {message}")

    # One title is used twice, so pathways go by id. The relations list the parent first.
    members = mg.Connections.read(paths.pathways, outputs=1)
    relations = mg.Connections.read(paths.relations, inputs=1, outputs=0, header=False)
    print(f"Genes to pathways: {members}")
    frame, labels = synthetic_expression(members)
    print(f"Aligning to synthetic data of {len(frame):,} samples and {frame.shape[1]:,} genes:")
    members = members.align(inputs=frame.columns, missing="drop")
    print("Keeping the relations among these pathways, which are human:")
    pathways = members.output_names
    hierarchy = relations.align(inputs=pathways, outputs=pathways, missing="drop")

    model = PathwayNetwork(members, hierarchy)
    expression = torch.tensor(frame[model.members.input_names].to_numpy())
    labels = torch.tensor(labels, dtype=torch.float32)
    train(model, expression[HELD_OUT:], labels[HELD_OUT:])
    with torch.no_grad():
        correct = (model(expression[:HELD_OUT]) > 0) == labels[:HELD_OUT]
    print(f"\nHeld-out accuracy: {correct.float().mean():.1%}")

    edges = pd.DataFrame(model.members.edges())
    strength = edges.weight.pow(2).groupby(edges.output).sum().pow(0.5).nlargest(6)
    titles = pathway_titles(paths.pathways)
    print("Pathways by the norm of their learned gene weights (* marks a planted one):")
    for pathway, norm in strength.items():
        print(f"  {'*' if pathway in PLANTED else ' '} {norm:5.2f}  {pathway:<14}{titles[pathway]}")
    print("A parent or child of a planted pathway shares its genes, and so some of its signal.")

    compare_with_dense(members, expression[:BATCH])


if __name__ == "__main__":
    main()
