"""The comparison as a short table, and one sentence on what to use."""

from ameicl.run.record import Entry
from ameicl.run.result import Run

TITLES = {
    "majority": "Majority class",
    "tfidf": "TF-IDF + logistic regression",
    "embedding": "Embeddings + logistic regression",
    "zero-shot": "Zero-shot",
    "random": "Random prompts",
    "yours": "Your prompt",
    "generated": "Chosen prompt, free generation",
    "prompt": "Mode prompt",
    "neighbours": "Mode neighbours",
    "readout": "Mode readout",
}
_SHORT = {
    "tfidf": "TF-IDF",
    "embedding": "embeddings",
    "yours": "your prompt",
    "zero-shot": "zero-shot",
}
_OBJECTIVES = {"macro-f1": "macro-F1", "balanced-accuracy": "balanced accuracy"}
_ROWS = {
    "test": "On the test rows",
    "held-out": "On held-out rows of the pool",
    "reused": "On rows of the pool; some helped to choose the prompt, which flatters it",
}


def objective_name(result: Run) -> str:
    """In words."""
    if result.task.labels:
        return _OBJECTIVES.get(result.record.objective, "accuracy")
    metric = result.record.settings.as_json()["metric"]
    return "log-likelihood" if metric in (None, "loglik") else str(metric)


def figure(result: Run, number: float) -> str:
    return f"{number:.1f}%" if result.task.labels else f"{number:.2f}"


def caption(result: Run) -> str:
    return f"{_ROWS[str(result.record.compared_on)]}, with 95% intervals"


def table(result: Run) -> list[list[str]]:
    """A header, and a line for each entry. A star marks the mode that `predict` uses."""
    record, digits = result.record, 1 if result.task.labels else 2
    keys = dict.fromkeys(["accuracy", "macro-f1", record.objective] if result.task.labels else [""])
    titles = [_OBJECTIVES.get(key, key or objective_name(result)) for key in keys]

    def line(entry: Entry) -> list[str]:
        figures = ("{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(digits, *entry.by(k)) for k in keys)
        title = TITLES[entry.name] + " *" * (entry.name == record.mode)
        return [title, *figures, f"{entry.rows:,}", f"{entry.tokens_per_row:,.0f}"]

    return [["", *titles, "rows", "tokens/row"], *map(line, record.comparison)]


def advice(result: Run) -> str:
    record = result.record
    figures = {entry.name: entry.by(record.objective) for entry in record.comparison}
    if record.mode not in figures:
        return "The default mode was not measured; raise --budget, or pass --test with new rows."
    ours, low, _ = figures[record.mode]
    simple = max(
        figures.keys() & _SHORT.keys(),
        key=lambda name: (figures[name][0], name),
        default=None,
    )
    best = max(ours, figures[simple][0] if simple else ours)
    floor = max(low, figures[simple][1] if simple else low)
    if "majority" in figures and floor <= figures["majority"][0]:
        return (
            "Nothing here is shown to beat a constant answer: check the labels, add labelled rows, "
            "or try a larger model."
        )
    measure = objective_name(result)
    # What a model scored on a few rows has to lead clearly; a tie goes to what needs no model.
    if (
        simple
        and (figures[simple][0] if simple in ("tfidf", "embedding") else figures[simple][1]) >= ours
    ):
        what = {
            "tfidf": "TF-IDF with logistic regression, which needs no language model",
            "embedding": f"logistic regression on {record.embedder}, which needs no language model",
            "yours": "your own prompt",
            "zero-shot": "the prompt without examples",
        }[simple]
        return (
            f"Use {what}: its {measure} is {figure(result, best)}, against "
            f"{figure(result, ours)} for the mode {record.mode}."
        )
    against = (
        f", against {figure(result, figures[simple][0])} for {_SHORT[simple]}" if simple else ""
    )
    return (
        f"Use `ameicl predict`, which takes the mode {record.mode}: its {measure} is "
        f"{figure(result, ours)}{against}."
    )
