"""The `zerort` command, which is the C++ program that lies in this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = str(Path(__file__).parent / "bin" / "zerort")
    os.execv(program, [program, *sys.argv[1:]])
