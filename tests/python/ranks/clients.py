"""Programs on transformers, accelerate, PEFT and TRL, which know only DeepSpeed.

Run on the real one, this records the figures that test_clients.py expects:

    torchrun --nproc-per-node 2 bench/on_deepspeed.py tests/python/ranks/clients.py FILE [CASE]...
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

WORDS = 32
OPTIMIZER = {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}
SCHEDULE = {f"warmup_{key}": "auto" for key in ("min_lr", "max_lr", "num_steps")}
FROM_CONFIG = {"optimizer": {"type": "AdamW", "params": OPTIMIZER | {"torch_adam": True}}}
SCHEDULED = FROM_CONFIG | {
    "scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE | {"total_num_steps": "auto"}}
}


def make_pretrained(folder):
    """A tiny Llama, before any DeepSpeed config is in force."""
    if dist.get_rank() == 0:
        settings = transformers.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=16,
            intermediate_size=40,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        model = transformers.LlamaForCausalLM(settings)
        generator = torch.Generator().manual_seed(0)
        for each in model.parameters():
            each.data = torch.randn(each.shape, generator=generator) / 5 + (each.dim() == 1)
        model.save_pretrained(folder / "pretrained")
    dist.barrier()
    return folder / "pretrained"


def samples(count):
    rows = torch.randint(3, WORDS, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def config(stage, blocks=None):
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    return (
        dict.fromkeys((*automatic, "gradient_accumulation_steps"), "auto")
        | {"zero_optimization": zero | dict.fromkeys(sizes, "auto")}
        | json.loads(json.dumps(blocks or {}))
    )


def arguments(kind, folder, deepspeed, **others):
    """With 20 samples on two ranks, an epoch's last window has one micro-batch of two."""
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(output_dir=folder / "run", deepspeed=deepspeed, **usual | others)


def history(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return {key: [row[key] for row in trainer.state.log_history if key in row] for key in keys}


def with_trainer(folder, stage, blocks=None, lora=False, reentrant=None):
    """Trains with evaluations, generates, saves, and then trains again from the middle."""
    pretrained = make_pretrained(folder)

    def train(resume):
        options = arguments(
            TrainingArguments,
            folder,
            config(stage, blocks),
            eval_strategy="epoch",
            save_strategy="steps",
            save_steps=2,
            activation_checkpointing=reentrant is not None,
            activation_checkpointing_kwargs={"use_reentrant": reentrant},
        )
        model = AutoModelForCausalLM.from_pretrained(pretrained)
        if lora:
            from peft import LoraConfig, get_peft_model

            torch.manual_seed(0)
            model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM"))
        trainer = Trainer(model, options, train_dataset=samples(20), eval_dataset=samples(6))
        trainer.train(resume_from_checkpoint=resume)
        dist.barrier()
        return trainer

    trainer = train(None)
    figures = history(trainer)
    prompt = samples(4)[dist.get_rank()]["input_ids"][None]
    length = 3 + 2 * dist.get_rank()
    tokens = trainer.model.eval().generate(
        input_ids=prompt, max_new_tokens=length, min_new_tokens=length, do_sample=False
    )
    figures["generated"] = tokens[0].tolist()
    trainer.save_model(folder / "saved")
    dist.barrier()
    from safetensors.torch import load_file

    saved = load_file(next((folder / "saved").glob("*.safetensors")))
    figures["saved"] = [float(saved[name].norm()) for name in sorted(saved)]
    figures["resumed"] = history(train(str(folder / "run" / "checkpoint-2")))["loss"]
    return figures


def with_accelerate(folder, stage):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    pretrained = make_pretrained(folder)
    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = DeepSpeedPlugin(hf_ds_config=config(stage) | {"gradient_accumulation_steps": 2})
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(samples(20), batch_size=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    def epoch():
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            yield accelerator.reduce(loss.detach(), "mean").item()

    losses = list(epoch())
    accelerator.save_state(folder / "state")
    losses += epoch()
    accelerator.load_state(folder / "state")
    return {"loss": losses, "resumed": list(epoch())}


def with_trl(folder, stage, method):
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    pretrained = make_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )
    texts = ["".join(f" w{i}" for i in row["input_ids"].tolist()) for row in samples(60)]
    load = partial(AutoModelForCausalLM.from_pretrained, pretrained)
    if method == "sft":
        options = arguments(trl.SFTConfig, folder, config(stage))
        make, rows = partial(trl.SFTTrainer, load()), {"text": texts[:20]}
    else:
        options = arguments(trl.DPOConfig, folder, config(stage))
        make = partial(trl.DPOTrainer, load(), load())
        rows = {"prompt": texts[:20], "chosen": texts[20:40], "rejected": texts[40:]}
    trainer = make(args=options, train_dataset=Dataset.from_dict(rows), processing_class=tokenizer)
    trainer.train()
    return history(trainer)


CASES = {
    "trainer-2": partial(with_trainer, stage=2),
    "trainer-3": partial(with_trainer, stage=3, reentrant=False),
    "trainer-2-config-optimizer": partial(with_trainer, stage=2, blocks=FROM_CONFIG),
    "trainer-3-config-schedule": partial(with_trainer, stage=3, blocks=SCHEDULED, reentrant=True),
    "lora-2": partial(with_trainer, stage=2, lora=True, reentrant=True),
    "lora-3": partial(with_trainer, stage=3, lora=True),
    **{f"accelerate-{stage}": partial(with_accelerate, stage=stage) for stage in (2, 3)},
    **{
        f"{method}-{stage}": partial(with_trl, stage=stage, method=method)
        for method in ("sft", "dpo")
        for stage in (2, 3)
    },
}


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    file = Path(sys.argv[1])
    recorded = json.loads(file.read_text()) if file.exists() else {}
    for case in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory() as own:
            names = [own]
            dist.broadcast_object_list(names)
            recorded[case] = CASES[case](Path(names[0]))
            dist.barrier()
        if dist.get_rank() == 0:
            lines = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in recorded.items())
            file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
