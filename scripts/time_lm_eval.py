"""Time a run's prompt as an lm-evaluation-harness task: on a running server, and on its `hf` model.

ameicl serve --model openai-community/gpt2
python scripts/time_lm_eval.py http://localhost:8000 RUN_DIR sst2/test.jsonl
"""

import json
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import ameicl
from ameicl.data.table import read_table

ROWS = 200


def timed(model: Any, folder: str) -> str:
    """The task's seconds and accuracy, with the model already loaded."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    start = time.perf_counter()
    with chdir(folder):
        found = lm_eval.simple_evaluate(
            model, tasks=["ameicl_prompt"], task_manager=manager, bootstrap_iters=0
        )
    seconds = time.perf_counter() - start
    return f"{seconds:.2f} s, accuracy {found['results']['ameicl_prompt']['acc,none']:.3f}"


def main(url: str, run: str, data: str) -> None:
    served = httpx.get(f"{url}/engine").json()["info"]
    name, dtype = served["model"], served["dtype"]
    result = ameicl.Result.load(run)
    examples = result.task.examples(read_table(data, "test"))[:ROWS]
    rows = [{**example.fields, "answer": example.label} for example in examples]
    with TemporaryDirectory() as folder:
        Path(folder, "task.yaml").write_text(ameicl.export(result, "lm-eval"))
        Path(folder, "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for size in (1, 1, 4, 16, 64):  # the first only warms up
            local = get_model("hf")(name, device="cpu", dtype=dtype, batch_size=size)
            print(f"hf, batch {size}: {timed(local, folder)}", flush=True)
        remote = get_model("local-completions")(
            base_url=f"{url}/v1/completions", model=name, batch_size=64
        )
        print(f"ameicl serve, batch 64: {timed(remote, folder)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
