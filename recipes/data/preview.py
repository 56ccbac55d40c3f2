"""One sequence as text for the terminal, with its targets marked."""

import re
import sys
from typing import Any

import numpy as np

from recipes.data.tokens import Tokens

_LONGEST_STRETCH = 600  # characters
_MOST_STRETCHES = 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would act on these


def mark_targets(where: str, tokens: Tokens, tokenizer: Any) -> str:
    """Indented, with « and » around the targets. The middle of anything long is left out."""
    changes = np.flatnonzero(np.diff(tokens.is_target)) + 1
    stretches = []
    for ids, is_target in zip(
        np.split(tokens.ids, changes), np.split(tokens.is_target, changes), strict=True
    ):
        text = _shortened(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))
        stretches.append(f"«{text}»" if is_target[0] else text)
    if len(stretches) > _MOST_STRETCHES:
        half = _MOST_STRETCHES // 2
        stretches[half:-half] = ["\n[... more turns ...]\n"]
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], "".join(stretches))
    text = f"{where}, with its targets between « and »:\n" + "\n".join(
        f"  {line}" for line in text.split("\n")
    )
    # A log in a narrow encoding must not end the run.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_STRETCH:
        return text
    kept = _LONGEST_STRETCH // 3
    return f"{text[:kept]} [... {len(text) - 2 * kept:,} characters ...] {text[-kept:]}"
