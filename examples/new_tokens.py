"""Add three tokens to distilgpt2 and train their rows alone. Needs the `transformers` extra."""

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskgrad as mg

SENTENCES = {
    "<fruit>": " is sweet, red and grows on trees.",
    "<city>": " lies on the coast and has a busy harbour.",
    "<animal>": " has four legs and sleeps all winter.",
}


def main(name="distilbert/distilgpt2", steps=60):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    old_tokens = len(tokenizer)
    tokenizer.add_tokens(list(SENTENCES))
    tokenizer.pad_token = tokenizer.eos_token
    # Resize first: a mask cannot follow a change of shape.
    model.resize_token_embeddings(len(tokenizer))
    old_rows = model.get_input_embeddings().weight[:old_tokens].detach().clone()

    mg.train_only(model, {"transformer.wte.weight": mg.at[old_tokens:]})
    mg.pack(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"Training {sum(parameter.numel() for parameter in trainable):,} values")

    texts = [f"The {token}{rest}" for token, rest in SENTENCES.items()]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW(trainable, lr=0.02, weight_decay=0.1)
    losses = []
    for _ in track(range(steps), "Train three rows"):
        optimizer.zero_grad()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"Loss on the three sentences: {losses[0]:.2f} before, {losses[-1]:.2f} after")

    mg.bake(model)
    weight = model.get_input_embeddings().weight
    print(f"Old rows bit-identical: {torch.equal(weight[:old_tokens], old_rows)}")
    print(f"Output head still tied: {model.lm_head.weight is weight}")
    for token in SENTENCES:
        prompt = tokenizer(f"The {token}", return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=10, pad_token_id=tokenizer.eos_token_id)
        print(tokenizer.decode(output[0]))
    return losses


if __name__ == "__main__":
    main()
