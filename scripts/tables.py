"""Rewrite the tables and the figure in docs/ from the records in docs/records/.

A table stands between `<!-- table: NAME [ARGUMENT] -->` and `<!-- end -->`.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

from ameicl.bench import columns, figures, output

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.S)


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
    shown = {"best-of-n": ".1f", "adaptive": ".1f", "lead": "+.1f"}
    mean = {name: sum(line[name] for line in lines) / len(lines) for name in shown}
    formats = {"task": "", "model": "", "tokens": columns.COMPARE["tokens"], **shown, "by_seed": ""}
    return output.table([*lines, {"task": "mean", **mean}], formats)


def comparison(task: str) -> str:
    return output.filled_table(records(f"compare-{task}"), columns.COMPARE)


def values(name: str) -> str:
    return output.filled_table(
        records(f"values-{name}"), {"task": "", "model": ""} | columns.VALUES
    )


def cost(name: str) -> str:
    return output.filled_table(records(f"cost-{name}"), columns.COST)


def _range(record: dict[str, Any]) -> str | None:
    return "{slowest:.1f} to {fastest:.1f}".format(**record) if "slowest" in record else None


def speed(dtype: str) -> str:
    """A row for each load, with the lead over the faster of vLLM's modes."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for record in filter(lambda record: "peer" in record, records(f"speed-{dtype}*")):
        shots = f", {record['shots']} shots" if record["shots"] else ""
        record |= {"data": record["data"].split("/")[0] + shots, "range": _range(record)}
        row = rows.setdefault((record["model"], record["data"], record["shape"]), record)
        row[record["peer"].removeprefix("ameicl-")] = record["queries_per_s"]
        if record["peer"].startswith("vllm"):
            row["lead"] = min(row.get("lead", math.inf), row["ameicl"] / record["queries_per_s"])
            if "tokens_per_query" in record:
                row["vllm_tokens"] = record["tokens_per_query"] / row["tokens_per_query"]
    peers = ("strings", "unpacked", "plain", "vllm-eager", "vllm-compiled")
    formats = {"model": "", "data": "", "shape": "", "ameicl": ".1f", "range": ""}
    formats |= dict.fromkeys(peers, ".1f") | {"lead": ".2f", "vllm_tokens": ".2f"}
    return output.filled_table(
        list(rows.values()), formats | {"share_of_limit": ".0%", "peak_gb": ".1f"}
    )


def serving() -> str:
    formats = {"peer": "", "queries_per_s": ".1f", "range": "", "p50_ms": ",.0f", "p99_ms": ",.0f"}
    named = [r | {"peer": r["peer"].rstrip(" 12"), "range": _range(r)} for r in records("serve")]
    return output.table(named, formats)


TABLES = {f.__name__: f for f in (quality, comparison, values, cost, speed, serving)}


def filled(marked: re.Match[str]) -> str:
    name, *arguments = marked[2].split()
    return f"{marked[1]}{TABLES[name](*arguments)}\n{marked[3]}"


def draw(path: Path) -> None:
    rows = [
        figures.accuracy_against_cost(records(f"compare-{task}"), f"{title}, gpt2")
        for task, title in (("sst2", "SST-2"), ("subj", "Subj (a small sample)"))
    ]
    figures.save(path, *rows)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(MARKED.sub(filled, page.read_text()))
    draw(DOCS / "accuracy-against-cost.png")
