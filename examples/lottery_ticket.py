"""The lottery ticket (Frankle and Carbin, 2019): train, prune a fifth, rewind and repeat."""

import copy

import digits
import lenet
import torch

import maskgrad as mg

torch.manual_seed(0)
train, held_out = digits.load()
model = lenet.make()
initial = copy.deepcopy(model.state_dict())
masks = None
print("kept    ticket  same mask, new weights")
for round_number in range(16):
    lenet.train(model, train, epochs=3)
    if round_number % 5 == 0:
        control = lenet.train(mg.set_masks(lenet.make(), mg.masks(model)), train, epochs=3)
        ticket, control = (digits.accuracy(m, held_out) for m in (model, control))
        print(f"{0.8**round_number:6.1%}  {ticket:.1f}%   {control:.1f}%")
    masks = mg.select(mg.scores.magnitude(model), sparsity=0.2, among=masks)
    mg.rewind(mg.prune(model, keep=masks), initial)
