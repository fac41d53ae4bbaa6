"""Makes the tiny random models in models/, and records how transformers and PEFT train them.

The tests compare torch_llama with those records, and so need no Python.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from check_against_transformers import Job, train_in_transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config, Qwen2Tokenizer

HERE = Path(__file__).parent
STEPS = 5
CONTEXT = 16
LORA_RANK = 2
SIZES: dict[str, Any] = {
    "vocab_size": 27,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.01,
}
# Of a head's four pairs, one keeps its frequency, one is blended, and two are slowed.
LLAMA3_ROPE: Any = {
    "rope_type": "llama3",
    "rope_theta": 200.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
LLAMA_OPTIONS: dict[str, Any] = {"head_dim": 8, "attention_bias": True, "mlp_bias": True}


def save_model(config: Any, folder: Path, shard_size: str) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # Far from the usual start, where attention is flat, and norms and biases hide their uses.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "norm" in name else 0, std=0.4)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)

    words = [*"abcdefghijklmnopqrstuvwxyz", "<|endoftext|>"]
    tokenizer = Qwen2Tokenizer(vocab={word: token for token, word in enumerate(words)}, merges=[])
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    tokens = torch.randint(len(words), [200], dtype=torch.int32)
    save_file({"tokens": tokens}, folder / "tokens.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="torch_llama, which gives PEFT the adapters' first values")
    program = parser.parse_args().program
    for name, config, shard_size in [
        ("llama3", LlamaConfig(**SIZES, **LLAMA_OPTIONS, rope_parameters=LLAMA3_ROPE), "8KB"),
        ("qwen2", Qwen2Config(**SIZES, tie_word_embeddings=True, pad_token_id=26), "1MB"),
    ]:
        folder = HERE / "models" / name
        shutil.rmtree(folder, ignore_errors=True)
        save_model(config, folder, shard_size)
        for record, rank in [("transformers.jsonl", 0), ("peft.jsonl", LORA_RANK)]:
            job = Job([program], folder, HERE / "config.json", CONTEXT, rank)
            lines = [json.dumps(step) + "\n" for step in train_in_transformers(job, STEPS)]
            (folder / record).write_text("".join(lines))


if __name__ == "__main__":
    main()
