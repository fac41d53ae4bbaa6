#!/usr/bin/env python3
"""Downloads a Hugging Face model and turns a text into its tokens, ready for fine-tuning.

Needs: pip install huggingface_hub tokenizers safetensors numpy
"""

import argparse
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


def fetch(model: str, folder: Path) -> None:
    """Puts the model's files in `folder`, from a local folder or else from the hub."""
    source = Path(model)
    if not source.is_dir():
        snapshot_download(model, local_dir=folder, allow_patterns=MODEL_FILES)
    elif source.resolve() != folder.resolve():
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in MODEL_FILES:
            for file in source.glob(pattern):
                shutil.copyfile(file, folder / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, such as distilbert/distilgpt2, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("folder", type=Path, help="gets the model and tokens.safetensors")
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not text:
        parser.error(f"{args.text} is empty")
    try:
        fetch(args.model, args.folder)
    except (OSError, ValueError) as error:
        parser.error(f"cannot fetch {args.model}: {error}")
    if not (args.folder / "tokenizer.json").exists():
        parser.error(f"{args.model} has no tokenizer.json")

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
