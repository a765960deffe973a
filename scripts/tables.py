"""Rewrite the tables and the figure in docs/ from the records in docs/records/.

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


def comparison(task: str) -> str:
    figures = dict.fromkeys(("mean", "std", "worst", "single"), ".1f")
    return output.table(records(f"compare-{task}"), {"method": "", "tokens": ",.0f", **figures})


def speed(pattern: str) -> str:
    timed = [record for record in records(pattern) if "peer" in record]
    for record in timed:
        record["range"] = f"{record['slowest']:.1f} to {record['fastest']:.1f}"
        record["data"] = f"{record['data'].split('/')[0]}, {record['shots'] or 4} shots"
    first = {"model": ""} if pattern == "speed" else {"model": "", "dtype": "", "data": ""}
    columns = {"shape": "", "peer": "", "queries_per_s": ".1f", "range": "", "our_lead": ".2f"}
    columns |= {"tokens_per_query": ".1f", "share_of_limit": ".0%", "peak_gb": ".1f"}
    return output.table(timed, first | columns)


def cost() -> str:
    columns = {"task": "", "model": "", "method": "", "calls": ",", "tokens": ","}
    return output.table(records("cost*"), columns | {"device_hours": ".3g", "projection": ""})


def serving() -> str:
    rates = dict.fromkeys(("queries_per_s", "slowest", "fastest"), ".1f")
    return output.table(records("serve"), {"peer": "", **rates, "p50_ms": ".0f", "p99_ms": ".0f"})


def table(name: str) -> str:
    kind, _, argument = name.partition(" ")
    makers: dict[str, Any] = {f.__name__: f for f in (quality, comparison, speed, cost, serving)}
    return str(makers[kind](*argument.split()))


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        marked = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.S)
        page.write_text(marked.sub(lambda m: f"{m[1]}{table(m[2])}\n{m[3]}", page.read_text()))
    tasks = dict.fromkeys(record["task"] for record in records("compare-*"))
    panels = {f"{t}, gpt2": output.accuracy_against_cost(records(f"compare-{t}")) for t in tasks}
    if panels:
        output.figure(DOCS / "accuracy-against-cost.png", panels)
