"""Whole outputs, kept in `expected/`. `UPDATE_GOLDEN=1` writes them anew."""

import os
import re
import sys
from pathlib import Path

import torch

GOLDEN = Path(__file__).parent / "expected"
IS_DEVELOPMENT_STACK = sys.version_info[:2] == (3, 11) and torch.__version__.startswith("2.13.")


def compare_text(name, text, notes):
    """Notes say what a stack lacks, and Python 3.10 underlines whole lines: those parts may differ."""

    def simplify(text):
        if IS_DEVELOPMENT_STACK:
            return text
        text = " ".join(text.split())
        for note in notes:
            text = text.replace(" " + note, "")
        return text if sys.version_info >= (3, 11) else re.sub(r"[-^| ]+", " ", text)

    path = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN") and IS_DEVELOPMENT_STACK:
        path.write_text(text, encoding="utf-8")
    assert simplify(text) == simplify(path.read_text(encoding="utf-8"))
