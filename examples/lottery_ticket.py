"""The lottery ticket (Frankle and Carbin, 2019): train, prune a fifth, rewind and repeat."""

import copy

import digits
import torch

import maskgrad as mg


def main(rounds=16, epochs=3):
    torch.manual_seed(0)
    train, held_out = digits.load()
    model = digits.lenet()
    initial = copy.deepcopy(model.state_dict())
    masks, results = None, []
    print("kept    ticket  same mask, new weights")
    for round_number in range(rounds):
        digits.trained(model, train, epochs)
        if round_number % 5 == 0:
            control = digits.trained(mg.set_masks(digits.lenet(), mg.masks(model)), train, epochs)
            ticket, control = (digits.accuracy(m, held_out) for m in (model, control))
            print(f"{0.8**round_number:6.1%}  {ticket:.1f}%   {control:.1f}%")
            results.append((ticket, control))
        masks = mg.select(mg.scores.magnitude(model), sparsity=0.2, among=masks)
        mg.rewind(mg.prune(model, keep=masks), initial)
    return model, results


if __name__ == "__main__":
    main()
