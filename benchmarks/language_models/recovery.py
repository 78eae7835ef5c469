"""Prune, recover with masked LoRA, pack: `python -m benchmarks.language_models.recovery`."""

import argparse
import time

import peft
import torch

import maskgrad as mg
from benchmarks.language_models.corpus import MODELS, Corpus, load_model
from maskgrad.integrations.peft import mask_adapters

PROMPT, NEW_TOKENS = "A function definition is", 24


def generate(model, tokenizer):
    """The continuation of the prompt, and the tokens a second in the best of four runs."""
    prompt, times = tokenizer(PROMPT, return_tensors="pt"), []
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for _ in range(4):
        start = time.perf_counter()
        (ids,) = model.generate(**prompt, **lengths, pad_token_id=tokenizer.eos_token_id)
        times.append(time.perf_counter() - start)
    return tokenizer.decode(ids), NEW_TOKENS / min(times)


def recover(model, sequences, steps):
    is_transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    config.fan_in_fan_out = is_transposed
    model = mask_adapters(peft.get_peft_model(model, config))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for ids in sequences[torch.randperm(len(sequences))].split(2)[:steps]:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.merge_and_unload().requires_grad_()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--sparsity", type=float, default=0.7)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--load", help="a pruned model from the table's --save, to skip that stage")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, corpus = load_model(options.model), Corpus(options.model)

    def prune():
        if options.load:
            mg.load(model, options.load)
            return model
        return mg.prune_oneshot(model, model, corpus.calibration, options.sparsity)

    stages = {
        "dense": lambda: model,
        "pruned": prune,
        "recovered": lambda: recover(model, corpus.training, options.steps),
        "packed": lambda: mg.pack(model),
    }
    print("| Stage | Seconds | Reference | News | MB | Tokens a second |\n" + "|---" * 6 + "|")
    texts = {}
    for stage, run in stages.items():
        start = time.perf_counter()
        model = run()
        seconds = time.perf_counter() - start
        texts[stage], speed = generate(model, corpus.tokenizer)
        perplexities = " | ".join(f"{value:.1f}" for value in corpus.perplexities(model).values())
        size = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()]) / 1e6
        print(
            f"| {stage} | {seconds:.0f} | {perplexities} | {size:.0f} | {speed:.0f} |", flush=True
        )
    for stage, text in texts.items():
        print(f"{stage}: {text!r}")


if __name__ == "__main__":
    main()
