"""Metrics that judge a generated answer against its reference."""

from collections.abc import Callable

from ameicl.errors import InputError, require

Metric = Callable[[str, str], float]  # (generated, reference) -> higher is better
CLASS_METRICS = ("accuracy", "macro-f1", "balanced-accuracy")
METRICS = (*CLASS_METRICS, "loglik", "exact", "bleu", "rouge")
PYTHON = "python:"  # starts the stored name of a metric that was given as a function


def load_metric(metric: str | Metric | None) -> Metric | None:
    """None for the metrics that generate nothing. The built-in ones range from 0 to 100."""
    if callable(metric):
        return metric
    if metric == "exact":
        return lambda got, wanted: 100.0 * (got.casefold().split() == wanted.casefold().split())
    if metric == "bleu":
        bleu = require("sacrebleu", "metrics").BLEU(effective_order=True)
        return lambda got, wanted: float(bleu.sentence_score(got, [wanted]).score)
    if metric == "rouge":
        rouge = require("rouge_score.rouge_scorer", "metrics").RougeScorer(["rougeL"])
        return lambda got, wanted: 100.0 * rouge.score(wanted, got)["rougeL"].fmeasure
    if str(metric).startswith(PYTHON):
        raise InputError(f"this run used {metric}; pass that function as `metric` in Python")
    return None
