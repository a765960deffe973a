"""Programs as npz files, which hold arrays and JSON and never a pickle."""

import io
import json
import zipfile
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np

from ameicl.data.task import Example
from ameicl.errors import InputError, first_line
from ameicl.programs.embedding import Embedder
from ameicl.programs.layout import Layout
from ameicl.programs.neighbours import NeighboursProgram, Vote
from ameicl.programs.program import Generated, Program, Restricted
from ameicl.programs.readout import Linear, LinearProgram, Reading
from ameicl.programs.tfidf import Tfidf

_FORMAT = 1


def to_bytes(program: Program) -> bytes:
    """Everything but the layout. The same program gives the same bytes."""
    offsets = program.rule.offsets if isinstance(program.rule, Restricted) else None
    about: dict[str, Any] = {
        "format": _FORMAT,
        "demonstrations": list(map(_listed, program.demonstrations)),
        "answer_tokens": int(program.answer_tokens),
        "generated": isinstance(program.rule, Generated),
        "offsets": None if offsets is None else list(map(float, offsets)),
    }
    arrays: dict[str, np.ndarray] = {}
    spaces: list[Embedder | Tfidf | None] = []
    if isinstance(program, LinearProgram):
        spaces, weights = [program.embedder, program.tfidf], program.linear.weights
        about |= {"reading": program.reading and asdict(program.reading), "blocks": list(weights)}
        arrays = {"bias": program.linear.bias} | {f"weights_{k}": w for k, w in weights.items()}
    elif isinstance(program, NeighboursProgram):
        spaces, rows = [program.space], list(map(_listed, program.rows))
        about |= {"rows": rows, "shots": program.shots, "vote": asdict(program.vote)}
        arrays = {} if program.embeddings is None else {"embeddings": program.embeddings}
    for space in spaces:
        if isinstance(space, Embedder):
            about["embedder"] = {"name": space.name, "revision": space.revision}
        elif space:
            about["terms"], arrays["idf"] = space.terms, space.idf
    text = np.frombuffer(json.dumps(about).encode(), np.uint8)
    np.savez(file := io.BytesIO(), about=text, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def from_bytes(data: bytes, layout: Layout) -> Program:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            about = json.loads(arrays["about"].tobytes())
            if about["format"] <= _FORMAT:
                return _program(about, arrays, layout)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"a stored program is damaged ({first_line(error)}); run the same `ameicl value` again"
        ) from error
    raise InputError(f"a stored program has format {about['format']}; upgrade ameicl")


def _listed(example: Example) -> list[Any]:
    return [example.row, example.fields, example.label, example.text, example.options]


def _program(about: dict[str, Any], arrays: Any, layout: Layout) -> Program:
    rule = Generated() if about["generated"] else Restricted(about["offsets"])
    shown = [Example(*each) for each in about["demonstrations"]]
    common = layout, shown, about["answer_tokens"], rule
    embedder = Embedder(**about["embedder"]) if "embedder" in about else None
    tfidf = Tfidf(about["terms"], arrays["idf"]) if "terms" in about else None
    if "blocks" in about:
        linear = Linear({k: arrays[f"weights_{k}"] for k in about["blocks"]}, arrays["bias"])
        if reading := about["reading"]:
            reading = Reading(**reading | {"layers": tuple(reading["layers"])})
        return LinearProgram(
            *common, linear=linear, reading=reading, embedder=embedder, tfidf=tfidf
        )
    if space := embedder or tfidf:
        return NeighboursProgram(
            *common,
            rows=[Example(*each) for each in about["rows"]],
            space=space,
            embeddings=arrays.get("embeddings"),
            shots=about["shots"],
            vote=Vote(**about["vote"]),
        )
    return Program(*common)
