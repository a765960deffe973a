"""Rewrite the tables in docs/ from the records in docs/records/.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path
from typing import Any

from ameicl.bench import output

DOCS = Path(__file__).parent.parent / "docs"


def records(pattern: str) -> list[dict[str, Any]]:
    paths = sorted((DOCS / "records").glob(f"{pattern}.json"))
    found = [record for path in paths for record in json.loads(path.read_text())]
    return [record | {"model": record["model"].split("/")[-1]} for record in found]


def quality() -> str:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for record in records("quality"):
        row = rows.setdefault((record["task"], record["model"]), dict(record))
        row[record["method"]] = record["single"]
        if record["method"] == "adaptive":
            seeds = record.get("singles", [record["single"]])
            row |= {"tokens": record["tokens"], "by_seed": ", ".join(f"{s:.1f}" for s in seeds)}
    lines = [row | {"lead": row["adaptive"] - row["best-of-n"]} for row in rows.values()]
    figures = {"best-of-n": ".1f", "adaptive": ".1f", "lead": "+.1f"}
    mean = {name: sum(line[name] for line in lines) / len(lines) for name in figures}
    columns = {"task": "", "model": "", "tokens": ",.0f", **figures, "by_seed": ""}
    return output.table([*lines, {"task": "mean", **mean}], columns)


def speed() -> str:
    timed = [record for record in records("speed") if "peer" in record]
    for record in timed:
        record["range"] = f"{record['slowest']:.1f} to {record['fastest']:.1f}"
    columns = {"model": "", "shape": "", "peer": "", "queries_per_s": ".1f", "range": ""}
    columns |= {"our_lead": ".2f", "tokens_per_query": ".1f", "share_of_limit": ".0%"}
    return output.table(timed, columns | {"peak_gb": ".1f"})


TABLES = {"quality": quality, "speed": speed}

if __name__ == "__main__":
    marked = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.S)
    for page in DOCS.glob("*.md"):
        page.write_text(marked.sub(lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}", page.read_text()))
