"""Rewrite the tables and the figure in docs/ from the records in docs/records/.

A table stands between `<!-- table: NAME [ARGUMENT] -->` and `<!-- end -->`.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from ameicl.bench import columns, figures, output

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.S)


def records(pattern: str) -> list[dict[str, Any]]:
    paths = sorted((DOCS / "records").glob(f"{pattern}.json"))
    found = [record for path in paths for record in json.loads(path.read_text())]
    return [record | {"model": record["model"].split("/")[-1]} for record in found]


def _mean(numbers: list[float], sign: str = "") -> str:
    """With the half-width of its 95% interval over seeds, if there are at least three."""
    mean = f"{np.mean(numbers):{sign}.1f}"
    if len(numbers) < 3:
        return mean
    return f"{mean} ± {stats.t.ppf(0.975, len(numbers) - 1) * stats.sem(numbers):.1f}"


def _singles(record: dict[str, Any]) -> list[float]:
    return [run["single"] for run in record["runs"]]


def quality() -> str:
    found = {(each["task"], each["model"], each["method"]): each for each in records("quality-*")}
    lines = []
    for task, model in dict.fromkeys(key[:2] for key in found):
        adaptive = found[task, model, "adaptive"]
        ours, plain = _singles(adaptive), _singles(found[task, model, "best-of-n"])
        means = {"adaptive": _mean(ours), "best-of-n": _mean(plain)}
        lead = _mean(list(np.subtract(ours, plain)), "+")
        lines.append(adaptive | means | {"seeds": len(ours), "lead": lead, "worst_seed": min(ours)})
    shown = dict.fromkeys(("seeds", "best-of-n", "adaptive", "lead"), ">") | {"worst_seed": ".1f"}
    return output.table(lines, {"task": "", "model": "", "tokens": ",.0f", **shown})


def _all_methods() -> list[dict[str, Any]]:
    return records("compare-sst2") + records("quality-sst2")[::-1]


def comparison() -> str:
    return output.filled_table(_all_methods(), columns.COMPARE)


def modes(case: str, *names: str) -> str:
    """A line for each task and model, over its seeds."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for record in records(f"modes-{case}"):
        if "tfidf" in record:
            record["lead"] = record["accuracy"] - max(record["tfidf"], record["minilm"])
        groups.setdefault((record["task"], record["model"]), []).append(record)
    lines = [
        {"task": task, "model": model, "seeds": len(own)}
        | {name: _mean([record[name] for record in own]).removesuffix(" ± 0.0") for name in names}
        for (task, model), own in groups.items()
    ]
    return output.table(lines, {"task": "", "model": ""} | dict.fromkeys(("seeds", *names), ">"))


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


TABLES = {f.__name__: f for f in (quality, comparison, modes, values, cost, speed, serving)}


def filled(marked: re.Match[str]) -> str:
    name, *arguments = marked[2].split()
    return f"{marked[1]}{TABLES[name](*arguments)}\n{marked[3]}"


def draw(path: Path) -> None:
    # Only one method has figures in its own order, which is too few for a panel.
    shown = [record | {"ordered_mean": None} for record in _all_methods()]
    figures.save(path, figures.accuracy_against_cost(shown, "SST-2, gpt2"))


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(MARKED.sub(filled, page.read_text()))
    draw(DOCS / "accuracy-against-cost.png")
