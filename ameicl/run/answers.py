"""Free-text answers: greedy generation, and the metrics that judge it."""

from collections.abc import Callable, Sequence

from ameicl.engine.base import Engine
from ameicl.engine.job import Ids, Job, Labels, length, pack
from ameicl.errors import InputError, require

Metric = Callable[[str, str], float]  # (generated, reference) -> higher is better
METRICS = ("accuracy", "loglik", "exact", "bleu", "rouge")
_ANY_TOKEN = Labels.of_tokens([0])


def load_metric(metric: str | Metric) -> Metric | None:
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
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
    return None


def generation_cost(engine_cost: Callable[[Job], int], contexts: Sequence[Ids], steps: int) -> int:
    """Tokens that `generate` computes at most: every step reads its unfinished texts again."""
    first = engine_cost(Job(contexts, [_ANY_TOKEN] * len(contexts), top=True))
    return steps * first + len(contexts) * steps * (steps - 1) // 2


def generate(
    engine: Engine, contexts: Sequence[Ids], steps: int, stop: str | None
) -> tuple[list[str], int]:
    """Greedy continuations, up to a special token, `stop` or `steps` tokens; and their cost."""
    special = engine.encoder.special_ids
    written: list[list[int]] = [[] for _ in contexts]
    active, tokens = list(range(len(contexts))), 0
    for _ in range(steps):
        texts = [contexts[i] + pack(written[i]) for i in active]
        readings = engine.run(Job(texts, [_ANY_TOKEN] * len(texts), top=True))
        tokens += readings.computed_tokens
        going = []
        for i, ids, token in zip(active, texts, readings.arrays["top_token"].tolist(), strict=True):
            if token not in special:
                written[i].append(token)
                stopped = stop is not None and stop in engine.encoder.decode(written[i])
                going += [] if stopped or length(ids) + 2 > engine.info.context else [i]
        if not (active := going):
            break
    answers = map(engine.encoder.decode, written)
    return [(text.partition(stop)[0] if stop else text).strip() for text in answers], tokens
