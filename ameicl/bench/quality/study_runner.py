"""The one runner behind every study. Scores are stored, so an interrupted study resumes."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import KFold

from ameicl.bench.output import Records
from ameicl.bench.quality import compare
from ameicl.bench.quality.arena import Arena, Prompt, Selection
from ameicl.bench.quality.datasets import find_split, load_task, sampled, with_pool
from ameicl.bench.quality.methods.search import experiment, method_of, selection_of
from ameicl.bench.quality.studies import Condition, Study
from ameicl.data.splits import classes_of, usable
from ameicl.data.table import read_table
from ameicl.data.task import Example
from ameicl.engine.job import WIDTH, Job, Labels, length
from ameicl.errors import InputError
from ameicl.run.experiment import Findings
from ameicl.run.inputs import Inputs
from ameicl.scoring.apply import rows_of
from ameicl.valuation import paper

log = logging.getLogger("ameicl")


def _inputs(condition: Condition) -> Inputs:
    # Texts are read without the template under study, so that the data's own wording comes off.
    template = condition.settings.template
    plain = template is not None and "{text}" in template and template.count("{") == 1
    settings = replace(condition.settings, template=None) if plain else condition.settings
    inputs = load_task(condition.folder, settings, condition.sample)
    splits = inputs.splits
    if plain:
        inputs = replace(
            inputs, splits=replace(splits, task=replace(splits.task, template=template))
        )
    kept = np.array(
        sampled(
            splits.task, splits.candidates, round(condition.pool_share * len(splits.candidates))
        )
    )
    if (share := condition.first_class_share) is not None:
        kept = np.random.default_rng(0).permutation(kept)
        first = classes_of(splits.task, splits.candidates)[kept] == 0
        total = min(first.sum() / 0.5, (~first).sum() / 0.9)  # the same at every share
        kept = np.sort(
            np.r_[
                kept[first][: max(1, round(share * total))],
                kept[~first][: round((1 - share) * total)],
            ]
        )
    inputs = with_pool(inputs, kept.tolist())
    if condition.test_typos:
        rng = np.random.default_rng(0)
        return replace(inputs, test=[with_typos(row, rng) for row in inputs.test or ()])
    if condition.test_folder is None:
        return inputs
    if (path := find_split(condition.test_folder, "test")) is None:
        raise InputError(f"{condition.test_folder} has no test file")
    rows = usable(splits.task.examples(read_table(path, "test")), str(path))
    return replace(
        inputs, test=[rows[i] for i in sampled(splits.task, rows, condition.sample.test)]
    )


def with_typos(example: Example, rng: np.random.Generator) -> Example:
    """Two neighbouring letters change places in a quarter of the words of four letters or more."""

    def mistype(word: re.Match[str]) -> str:
        text, at = word[0], rng.integers(1, len(word[0]) - 1)
        swapped = text[:at] + text[at + 1] + text[at] + text[at + 2 :]
        return swapped if rng.random() < 0.25 else text

    fields = {name: re.sub(r"\w{4,}", mistype, text) for name, text in example.fields.items()}
    return replace(example, fields=fields)


def _valued(arena: Arena, condition: Condition, done: Findings) -> Selection:
    values = done.values
    if condition.ranking != "value":
        if np.isnan(scores := getattr(values, condition.ranking)).all():
            raise InputError("this study needs robust scores, which this engine does not give")
        return arena.by_scores(scores)
    if condition.order is None:
        return selection_of(arena, done)
    prompts, single = arena.draw(values.stable_set), values.prompt
    if condition.order in ("ascending", "descending"):
        ordered = [p[np.argsort(values.value[p], kind="stable")] for p in (*prompts, single)]
        step = 1 if condition.order == "ascending" else -1
        prompts, single = np.array(ordered)[:-1, ::step], ordered[-1][::step]
    else:
        single = arena.rng("order").permutation(single)
    return arena.select(prompts, single)


def _perturbed(arena: Arena, eps: float, prompt: Prompt, queries: Sequence[Example]) -> np.ndarray:
    rows = rows_of(arena.scorer, arena.program(prompt), queries)
    logits, direction = arena.scorer.score(rows, robust=True)
    assert direction is not None
    return np.asarray(logits + eps * direction)


def _held_out_error(arena: Arena, done: Findings, variant: paper.Paper) -> float:
    """Five-fold mean squared error of the regression of subset accuracy."""
    memberships, rates = done.search.memberships, done.search.rates
    assert memberships is not None and rates is not None
    utilities = np.array([arena.accuracies(trial).mean() for trial in done.search.trials])
    errors = []
    for fit, held in KFold(min(5, len(rates))).split(rates):
        effects, _ = paper.marginal_effects(memberships[fit], rates[fit], utilities[fit], variant)
        predicted = paper.design_matrix(memberships[held], rates[held]) @ effects / variant.scale
        errors += list(utilities[fit].mean() + predicted - utilities[held])
    return float(np.mean(np.square(errors)))


def _per_example(arena: Arena, done: Findings) -> Iterator[dict[str, Any]]:
    encoder, body = arena.engine.encoder, arena.pool.layout.body
    texts = [encoder.start(encoder.encode(body(e))) for e in arena.pool.examples]
    job = Job([ids[:WIDTH] for ids in texts], [Labels((ids[WIDTH:],)) for ids in texts])
    logprobs = arena.derive(job, len(job), lambda readings: readings.logprobs)[:, 0]
    for example, ids, logprob, value in zip(
        arena.pool.examples, texts, logprobs, done.values.value, strict=True
    ):
        yield {
            "row": example.row,
            "value": value,
            "length": length(ids),
            "perplexity": np.exp(-logprob / (length(ids) - 1)),
        }


def run_study(
    study: Study, base: Condition, others: list[str], cache: Path, stable_rows: int | None
) -> list[dict[str, Any]]:
    method = base.settings.method
    if study.paper_only and method != "paper":
        raise InputError("this study varies a setting that only --method paper has")
    conditions = [(level, study.apply(base, level)) for level in study.levels(base, others)]
    all_inputs = [_inputs(condition) for _, condition in conditions]
    if study.multiple_choice and not all_inputs[0].splits.task.multiple_choice:
        raise InputError(f"the rows in {base.folder} have no options of their own")
    records, chosen_under = [], None
    with base.engine.opened() as engine, compare.cached_scores(cache, engine) as store:
        for (level, condition), inputs in zip(conditions, all_inputs, strict=True):
            log.info("%s: %r", study.axis, level)
            arena = compare.open_arena(
                inputs, engine, store, condition.settings, condition.protocol
            )
            choosing = replace(
                condition, test_eps=0.0, test_typos=False, test_folder=None, test_model=None
            )
            if choosing != chosen_under:  # levels that differ only in their test share a run
                done = experiment(arena, condition.variant or method_of(arena, method))
                chosen_under = choosing
            if study.per_example:
                about = compare.describe(arena)
                return [record | {"model": about["model"]} for record in _per_example(arena, done)]
            cost: dict[str, Any] = {
                "tokens": round(done.usage.tokens),
                "device_seconds": done.usage.seconds,
            }
            if condition.variant:
                cost["mse"] = _held_out_error(arena, done, condition.variant)
            chosen = {name: compare.select(arena, name) for name in study.baselines}
            chosen[method] = (_valued(arena, condition, done), cost)
            with ExitStack() as stack:
                if condition.test_model:
                    engine.release()
                    other = stack.enter_context(
                        replace(base.engine, model=condition.test_model, revision=None).opened()
                    )
                    scores = stack.enter_context(compare.cached_scores(cache, other))
                    arena = compare.open_arena(
                        inputs, other, scores, condition.settings, condition.protocol
                    )
                for name, (selection, spent) in chosen.items():
                    if condition.test_eps:
                        selection = replace(
                            selection, classify=partial(_perturbed, arena, condition.test_eps)
                        )
                    found = compare.judge(arena, selection, arena.test, stable_rows)
                    records.append(
                        {
                            "level": level,
                            "method": name,
                            **spent,
                            **found,
                            **compare.describe(arena),
                        }
                    )
    return records


def panels(study: Study, records: Records) -> dict[str, Callable[[Any], None]]:
    def scatter(name: str, axes: Any) -> None:
        axes.plot([r[name] for r in records], [r["value"] for r in records], ".", alpha=0.6)
        axes.set(xscale="log", xlabel=name, ylabel="value (points)")

    def lines(axes: Any) -> None:
        levels = list(dict.fromkeys(record["level"] for record in records))
        for shift, method in enumerate(dict.fromkeys(record["method"] for record in records)):
            own = [record for record in records if record["method"] == method]
            at = np.arange(len(own)) + 0.08 * shift
            bars = axes.errorbar(
                at,
                [r["mean"] for r in own],
                [r["std"] for r in own],
                fmt="o",
                capsize=3,
                label=f"{method}: mean and std",
            )
            if own[0]["single"] is not None:
                axes.plot(
                    at,
                    [r["single"] for r in own],
                    "*",
                    color=bars[0].get_color(),
                    markersize=11,
                    label=f"{method}: chosen prompt",
                )
        names = [str(level).replace("\n", " / ")[-28:] for level in levels]
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 60 else {}
        axes.set_xticks(range(len(levels)), names, parse_math=False, **slanted)
        axes.set(xlabel=study.axis, ylabel="test accuracy (%)")
        axes.legend(frameon=False, fontsize=8)

    if study.per_example:
        return {
            f"Value against {name}": partial(scatter, name) for name in ("length", "perplexity")
        }
    return {str(records[0]["model"]): lines}
