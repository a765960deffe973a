"""Running the benchmark commands in tests."""

import json

from ameicl.cli.main import run

SIZES = ["--pool-size", 30, "--dev-size", 6, "--test-size", 9, "--prompts", 2]
SIZES += ["--pool-prompts", 20, "--subsets", 6]


def status(folder, model, *arguments):
    chosen = ["--model", model, "--dtype", "float32"] if model else []
    out = ["--out", folder / "out.json", "--overwrite"]
    return run(["bench", *map(str, [*arguments, *chosen, *out])])


def bench(folder, model, *arguments):
    assert status(folder, model, *arguments) == 0
    return json.loads((folder / "out.json").read_text())
