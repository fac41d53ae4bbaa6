"""Checks torch_llama against transformers and PEFT, in FP32.

Both train from the same weights on the same batches, and every step's loss must agree within 0.1%.
Then the export must load, generate, and give the loss that torch_llama's next step has.

The model folder is one that scripts/prepare_model.py made.
Needs: pip install torch transformers peft
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "bench"))
from gpt_runs import micro_batch, next_token_loss

Metrics = list[dict[str, float]]


@dataclass
class Job:
    command: list[str]
    model: Path
    config: Path
    context: int
    lora: int

    def run(self, steps: int, *flags: str) -> None:
        ours = [f"--config={self.config}", f"--context={self.context}", f"--steps={steps}"]
        ours += [f"--model={self.model}", f"--tokens={self.model / 'tokens.safetensors'}"]
        ours += [f"--lora={self.lora}"] if self.lora else []
        subprocess.run([*self.command, *ours, *flags], check=True)

    def batch(self, step: int) -> torch.Tensor:
        size = json.loads(self.config.read_text())["train_batch_size"]
        tokens = load_file(self.model / "tokens.safetensors")["tokens"]
        return micro_batch(tokens, step, size, self.context)


def load_model(folder: Path) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    model, report = loaded
    if any(report.values()):
        sys.exit(f"{folder} does not load cleanly: {report}")
    return model


def load_adapter(folder: Path) -> Any:
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, is_trainable=True)
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    if different := wanted ^ load_file(folder / "adapter_model.safetensors").keys():
        sys.exit(f"{folder} and PEFT differ in these tensors: {sorted(different)}")
    return model


def starting_model(job: Job) -> Any:
    if not job.lora:
        return load_model(job.model)
    # The adapters start from random values, which a run of no steps exports.
    with tempfile.TemporaryDirectory() as folder:
        job.run(0, f"--export={folder}")
        return load_adapter(Path(folder))


def train_in_transformers(job: Job, steps: int) -> Metrics:
    config = json.loads(job.config.read_text())
    model = starting_model(job)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [one for one in trained if one.dim() > 1]},
        {"params": [one for one in trained if one.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, **config["optimizer"]["params"], fused=True)
    metrics = []
    for step in range(steps):
        loss = next_token_loss(model, job.batch(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, config["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()
        metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
    return metrics


def compare(what: str, found: float, expected: float, tolerance: float) -> None:
    difference = abs(found / expected - 1)
    print(f"{what:>8}  {found:11.6f}  {expected:12.6f}  {difference:10.5%}")
    if not difference < tolerance:
        sys.exit(f"The losses differ by more than {tolerance:.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "examples/torch_llama/config.json")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("model", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: build/bin/torch_llama")
    args = parser.parse_args()
    job = Job(args.command, args.model, args.config, args.context, args.lora)

    with tempfile.TemporaryDirectory() as folder:
        export, metrics = Path(folder, "export"), Path(folder, "metrics.jsonl")
        flags = [f"--checkpoints={folder}/checkpoints", f"--metrics={metrics}"]
        job.run(args.steps, *flags, f"--export={export}")
        job.run(args.steps + 1, *flags)
        *losses, next_loss = (json.loads(line)["loss"] for line in metrics.read_text().splitlines())
        expected = train_in_transformers(job, args.steps)
        tuned = load_adapter(export) if job.lora else load_model(export)
        tokenizer = AutoTokenizer.from_pretrained(export)

        print("\n    step  torch_llama  transformers  difference")
        for step, (found, theirs) in enumerate(zip(losses, expected, strict=True), start=1):
            compare(str(step), found, theirs["loss"], 1e-3)
        compare("export", next_loss, next_token_loss(tuned, job.batch(args.steps)).item(), 1e-5)

        original = AutoTokenizer.from_pretrained(job.model)
        for name in ("vocab", "special_tokens_map", "chat_template"):
            if getattr(tokenizer, name) != getattr(original, name):
                sys.exit(f"The export's tokenizer has another {name}")
        text = tuned.generate(input_ids=job.batch(0)[:1, :8], max_new_tokens=16, do_sample=False)
        print(f"The export generates: {tokenizer.decode(text[0])!r}")


if __name__ == "__main__":
    main()
