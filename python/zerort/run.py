"""Runs a script that was written for DeepSpeed on zerort's engine.

torchrun --nproc-per-node 2 -m zerort.run train.py [ARGUMENT]...
"""

import os
import runpy
import sys

import zerort


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    script = sys.argv[1]
    if not os.path.exists(script):
        sys.exit(f"zerort.run: there is no script '{script}'")
    zerort.patch_deepspeed()
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.abspath(script))  # As `python train.py` has it.
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
