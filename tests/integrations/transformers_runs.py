"""A small GPT-2 and its training."""

import peft
import torch
import transformers

import maskgrad as mg
from maskgrad.integrations.transformers import MaskCallback
from tests.integrations.runs import STEPS, mask_at_random, schedule_maker

WEIGHT = "transformer.h.0.mlp.c_fc.weight"
TOKENS = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0))


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True)
    )


def build(kind, seed=0):
    model = gpt()
    if kind == "tokens":
        return mg.pack(mg.train_only(model, {"transformer.wte.weight": mg.at[-3:]}))
    if kind == "lora":
        model = with_lora(model)
        return mask_at_random(
            model, next(n for n, _ in model.named_parameters() if "_A" in n), seed
        )
    if kind in ("masked", "packed", "gated"):
        mask_at_random(model, WEIGHT, seed if kind == "masked" else 0)
    if kind == "masked":
        mg.freeze(model, {"lm_head.weight": mg.at[:-3]})
    if kind == "gated":
        mg.add_gates(model, mg.gates.HardConcrete, params="*.mlp.*.weight")
    return mg.pack(model) if kind == "packed" else model


def make_trainer(kind, model, folder, *, process_group=None, callbacks=None, **options):
    make = schedule_maker(kind, params="*.mlp.*.weight", process_group=process_group)
    arguments = {
        "max_steps": STEPS,
        "save_steps": STEPS // 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "logging_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        **options,
    }
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=rows,
        eval_dataset=rows[:2],
        callbacks=[MaskCallback(make)] if callbacks is None else callbacks,
    )
