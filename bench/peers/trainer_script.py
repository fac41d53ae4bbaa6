"""An ordinary Trainer script, which from_python.py runs on DeepSpeed and on zerort."""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from footprint import proportional_set_size
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

TOKENS = 64
AUTOMATIC = ("reduce_bucket_size", "stage3_prefetch_bucket_size")
CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": "auto"}
    | dict.fromkeys(AUTOMATIC, "auto"),
}


def say(line: str) -> None:
    os.write(1, f"\n{line}\n".encode())


class Stopwatch(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Times each step. The last is not timed, because its memory is being sampled."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 == state.max_steps and state.is_world_process_zero:
            say("watch")
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            self.seconds.append(time.perf_counter() - self.start)
        else:
            control.should_save = False
            if state.is_world_process_zero:
                say("done")


def digest_of_masters(model: torch.nn.Module) -> str:
    from deepspeed.utils import safe_get_full_fp32_param

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(safe_get_full_fp32_param(parameter).numpy())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    for name in ("--text", "--folder"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--steps", "--batch", "--accumulation", "--save-at"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--resume")
    parser.add_argument("--config", help="a DeepSpeed config in place of its own")
    options = parser.parse_args()

    arguments = TrainingArguments(
        output_dir=str(options.folder),
        deepspeed=options.config or CONFIG,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulation,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="steps" if options.save_at else "no",
        save_steps=options.save_at,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    text = options.text.read_text()[:40_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)[:120]]
    say(f"baseline {os.getpid()} {proportional_set_size(os.getpid())}")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stopwatch = Stopwatch()
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[stopwatch])
    trainer.train(resume_from_checkpoint=options.resume)
    masters = digest_of_masters(model)
    if trainer.is_world_process_zero():
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        figures = {"losses": losses, "seconds": stopwatch.seconds, "masters": masters}
        (options.folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
