"""PackNet (Mallya and Lazebnik, 2018): three tasks in one network, with nothing forgotten."""

import digits
import torch

import maskgrad as mg


def make_task(train, held_out):
    """The digits with their pixels in a new order."""
    order = torch.randperm(784)
    return [(images[:, order], labels) for images, labels in (train, held_out)]


@torch.no_grad()
def outputs(model, owned, images):
    """A task sees its own weights and those of earlier tasks."""
    with mg.masked(model, owned):
        return model(images)


def learn(model, owned, train):
    """Train the free weights, keep the larger half of them for good, and return what is owned."""
    free = {name: ~mask for name, mask in owned.items()}
    digits.trained(mg.unprune(model), train)
    kept = mg.select(mg.scores.magnitude(model), sparsity=0.5, scope="layer", among=free)
    owned = {name: owned[name] | kept[name] for name in owned}
    digits.trained(mg.prune(model, keep=owned), train, epochs=2, lr=1e-3)
    mg.freeze(model, where=owned)
    return owned


def main():
    torch.manual_seed(0)
    data = digits.load()
    model = digits.lenet(bias=False)
    owned = {name: torch.zeros_like(w, dtype=torch.bool) for name, w in model.named_parameters()}
    learned = []
    for train, held_out in (make_task(*data) for _ in range(3)):
        owned = learn(model, owned, train)
        learned.append((owned, held_out, outputs(model, owned, held_out[0])))
    results = []
    for number, (owned, (images, labels), then) in enumerate(learned, 1):
        now = outputs(model, owned, images)
        accuracy, same = (now.argmax(1) == labels).float().mean().item(), torch.equal(now, then)
        print(f"task {number}: {accuracy:.1%}, outputs bit-identical: {same}")
        results.append((accuracy, same))
    return results


if __name__ == "__main__":
    main()
