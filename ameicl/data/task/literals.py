"""Lists that were saved to a CSV cell, by `json`, pandas or NumPy."""

import ast
import json
import re
from typing import Any

_OPENING = re.compile(r"""\s*(\[|\(['"]|\{['"]|array\()""")
_TOKEN = re.compile(
    r"""
    ,\s*dtype=(?:'[^']*'|\w+) | (?:array|np\.\w+)(?=\()   # NumPy's wrapping, which is dropped
    | ('(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | [\w.+-]+ | \S)
    """,
    re.X,
)
_LONGEST = 100_000  # characters; parsing Python takes far more memory than the text


def parsed(cell: Any) -> Any:
    """The list or dict that a cell spells out, or else the cell."""
    if isinstance(cell, tuple):
        return list(cell)
    if not isinstance(cell, str) or not _OPENING.match(cell) or len(cell) > _LONGEST:
        return cell
    for parse in (json.loads, _python):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return list(value) if isinstance(value, list | tuple) else value
    return cell


def _python(text: str) -> Any:
    """NumPy prints no commas, and Python would join `['a' 'b']` into one string."""
    source = ["("]
    for token in filter(None, _TOKEN.findall(text)):
        if source[-1] not in "([{,:" and token not in ")]},:":
            source.append(",")
        source.append(token)
    value = ast.literal_eval("".join(source[1:]))
    if not isinstance(value, list | tuple | dict) or source[-1] not in ")]}":
        raise ValueError(text)
    return value
