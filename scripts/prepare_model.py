#!/usr/bin/env python3
"""Downloads a Hugging Face model and turns a text into its tokens, ready for fine-tuning.

Needs: pip install huggingface_hub tokenizers safetensors numpy
"""

import argparse
import filecmp
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer

MODEL_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model*.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]


def model_files(folder: Path) -> list[Path]:
    return [file for pattern in MODEL_FILES for file in folder.glob(pattern)]


def fetch(model: str, folder: Path) -> None:
    """Copies the model's files to `folder`, from a local folder or else from the hub."""
    source = Path(model)
    if not source.is_dir():
        source = Path(snapshot_download(model, allow_patterns=MODEL_FILES))
    if not (source / "tokenizer.json").exists():
        raise ValueError("it has no tokenizer.json, which AutoTokenizer's save_pretrained() writes")
    # Such a file would be lost, or be read in place of this model's.
    for file in model_files(folder):
        if not (source / file.name).exists() or not filecmp.cmp(file, source / file.name):
            raise ValueError(f"{file} is not this model's; move it, or choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in model_files(source):
        if not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a hub name such as distilbert/distilgpt2")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("folder", type=Path, help="gets the model and tokens.safetensors")
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not text:
        parser.error(f"{args.text} is empty")
    try:
        fetch(args.model, args.folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot fetch {args.model}: {error}")

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    # A tokenizer that was saved by a training script may still cut or pad to that script's length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokens = tokenizer.encode(text).ids
    file = args.folder / "tokens.safetensors"
    save_file({"tokens": np.array(tokens, dtype=np.int32)}, file)
    print(f"Wrote {len(tokens)} tokens. Train with: --model {args.folder} --tokens {file}")


if __name__ == "__main__":
    main()
