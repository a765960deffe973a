"""From an experiment's findings to the result that users see."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ameicl.data.splits import is_empty
from ameicl.data.task import Example
from ameicl.engine.encoding import unmark
from ameicl.programs import storage
from ameicl.programs.baseline import baseline_program
from ameicl.programs.neighbours import neighbours_program
from ameicl.programs.program import Program, Restricted
from ameicl.run import folder, tables
from ameicl.run.comparison import MODES, Comparison, Measurement
from ameicl.run.experiment import Experiment, Findings
from ameicl.run.inputs import Inputs
from ameicl.run.record import FORMAT, ChosenExamples, DevFigures, ModelVersion, Record, TestFigures
from ameicl.run.result import Run
from ameicl.scoring.apply import apply, tokens_for
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.progress import showing
from ameicl.valuation.objectives import ACCURACY, MACRO_F1, MEAN_SCORE, Objective
from ameicl.valuation.offsets import helpful_offsets
from ameicl.version import __version__

_DOUBTFUL = 0.5
_HARMFUL_SHARE = 0.02  # at most, of the examples


def conclude(
    experiment: Experiment, found: Findings, inputs: Inputs, notes: list[str], progress: bool
) -> Run:
    pool, settings, values, usage = found.pool, experiment.settings, found.values, found.usage
    allowed = experiment.comparison_tokens(usage.tokens)
    dev, offsets = _dev_figures(found, experiment.objective, allowed)
    programs = _programs(experiment, found, inputs, offsets)
    comparison = Comparison(pool, experiment.objective, programs, found.survey, settings.seed)

    # The mode is settled on the pool's own rows, before any test row is scored.
    used = _used_queries(found)
    names = [name for name in comparison.names if inputs.test is None or name in MODES]
    allowed -= pool.scorer.usage.tokens
    with showing(pool.scorer, "Comparing on held-out rows", allowed, progress, capped=True):
        measured = comparison.held_out(names, used, allowed)
    modes, spent = comparison.ranked_modes(measured), pool.scorer.reset_usage()
    reused = "prompt" in measured and np.isin(measured["prompt"].rows, used).any()
    queries, compared_on, test = pool.queries, "reused" if reused else "held-out", None
    if inputs.test is not None:
        written = [example for example in inputs.test if not is_empty(example)]
        tokens = 12 * len(written) * pool.problem.call_tokens
        with showing(pool.scorer, "Scoring the test set", tokens, progress):
            tested = comparison.on_test(written, ("prompt", "generated", modes[0]))
        if "prompt" in tested:
            queries, compared_on, measured = written, "test", tested
            test = _test_figures(pool, programs["prompt"], inputs.test, written, tested)
        else:
            notes = [*notes, "There is no test figure: the prompt shows every labelled test row."]

    shown, stable_set = ([pool.examples[i] for i in x] for x in (values.prompt, values.stable_set))
    frame, info = pool.engine.frame(pool.layout.prefix(shown)), pool.engine.info
    shortened = {"shortened": pool.shortened} if pool.shortened else {}
    budget, embedder = settings.budget or found.search.budget, experiment.embedder
    record = Record(
        format=FORMAT,
        prompt=[example.row for example in shown],
        stable_set=[example.row for example in stable_set],
        tokens=round(usage.tokens),
        cached_tokens=round(usage.cached_tokens),
        calls=usage.calls,
        model_seconds=round(usage.seconds, 1),
        signal=found.search.signal,
        dev=dev,
        offsets=offsets,
        counts={"rows": len(pool.splits.rows), **pool.splits.counts, **shortened},
        notes=notes + found.notes + ([embedder.note] if embedder and embedder.note else []),
        settings=replace(
            settings, shots=pool.shots, budget=budget, eps=values.eps, chat=pool.layout.chat
        ),
        model=ModelVersion(info.model, info.revision, info.dtype),
        engine=pool.engine.name,
        version=__version__,
        task=pool.layout.task,
        system_role=pool.layout.system_role,
        answer_tokens=pool.answer_tokens,
        query_ending=unmark(frame.after),
        examples=ChosenExamples(shown, stable_set),
        seconds=round(usage.seconds, 1),
        test=test,
        objective=experiment.objective.name,
        words=pool.layout.words,
        instructions=found.instructions,
        mode=modes[0],
        modes=tuple(modes),
        embedder=embedder.name if embedder else None,
        comparison=[comparison.entry(name, each) for name, each in measured.items()],
        compared_on=compared_on,
        comparison_tokens=round(spent.tokens),
    )
    files = {
        name: storage.to_bytes(programs[m]) for m, name in folder.PROGRAMS.items() if m in modes
    }
    files[folder.CALLS] = tables.calls_parquet(pool, found.reported.trials)
    if (labels := pool.layout.task.labels) and record.mode in measured:
        answers = {mode: measured[mode] for mode in modes if mode in measured}
        name = folder.PREDICTIONS["test" if test else "held-out"]
        files[name] = tables.predictions_csv(labels, queries, answers, record.mode)
    return Run(
        record, unmark(frame.before), tables.value_rows(pool, values, found.survey), None, files
    )


def _programs(
    experiment: Experiment, found: Findings, inputs: Inputs, offsets: list[float] | None
) -> dict[str, Program]:
    pool, values = found.pool, found.values
    prompt = pool.program(values.prompt)
    programs = {"prompt": replace(prompt, rule=Restricted(offsets)) if offsets else prompt}
    programs |= found.survey.programs if found.survey else {}
    if inputs.baseline:
        programs["yours"] = baseline_program(
            inputs.baseline, pool.layout, pool.answer_tokens, pool.engine
        )
    if experiment.embedder:
        # Harmful: among the very worst, and below a typical example beyond its own error.
        worst = np.argsort(values.value)[: int(_HARMFUL_SHARE * len(values.value))]
        excluded = np.isin(
            pool.problem.sources, worst[(values.value + 2 * values.stderr)[worst] < 0]
        )
        if (doubt := found.valuation.problem.query_doubt) is not None:
            excluded |= doubt > _DOUBTFUL
        programs["neighbours"] = neighbours_program(pool, experiment.embedder, excluded)
    return programs


def _used_queries(found: Findings) -> np.ndarray:
    """Those that the search scored, or that the chosen prompt shows."""
    shown = np.flatnonzero(np.isin(found.pool.problem.sources, found.values.prompt))
    return np.unique(np.concatenate([shown, *(t.queries.ravel() for t in found.search.trials)]))


def _plain_objective(pool: FittedPool) -> Objective:
    """What the fields named `accuracy` hold."""
    return ACCURACY if pool.layout.answers else MEAN_SCORE


def _dev_figures(
    found: Findings, objective: Objective, allowed: float
) -> tuple[DevFigures, list[float] | None]:
    """The chosen and random prompts on the dev queries, and the chosen one's label offsets."""
    pool, prompt = found.pool, found.values.prompt
    random, own = found.reported.random_trials, found.reported.scored(prompt)
    asked = random[0].queries[:1]
    if not own or not np.array_equal(own[0][1], asked[0]):
        restricted = replace(pool, counts_outside=False)
        own.insert(0, (restricted.score(prompt[None], asked)[0][0], asked[0]))
    gold = pool.problem.gold[asked[0]]

    def by(measure: Objective) -> tuple[float, list[float]]:
        spread = np.concatenate([measure.score(trial.logits, gold) for trial in random])
        return float(measure.score(own[0][0], gold)), spread.round(3).tolist()

    chosen, spread = by(plain := _plain_objective(pool))
    scores = () if objective is plain else by(objective)
    figures = DevFigures(chosen, True, len(gold), float(np.mean(spread)), spread, *scores)
    logits, queries = map(np.concatenate, zip(*own, strict=True))
    if pool.counts_outside:  # the search scored each label with its ending, and `predict` does not
        program, rows = pool.program(prompt), [pool.queries[i] for i in queries.tolist()]
        affordable = int(len(rows) * allowed / 2 / tokens_for(pool.scorer, program, rows))
        if affordable > 0:
            kept = np.random.default_rng(0).permutation(len(rows))[:affordable]
            logits, queries = (
                apply(pool.scorer, program, [rows[i] for i in kept]).logits,
                queries[kept],
            )
    offsets = helpful_offsets(logits, pool.problem.gold[queries], found.valuation.weighted)
    return figures, None if offsets is None else offsets.tolist()


def _test_figures(
    pool: FittedPool,
    program: Program,
    rows: Sequence[Example],
    written: Sequence[Example],
    tested: Mapping[str, Measurement],
) -> TestFigures:
    """Of the fixed prompt."""
    objective, bare = _plain_objective(pool), replace(program, rule=Restricted())
    chosen, in_pool = apply(pool.scorer, bare, written), {e.content for e in pool.splits.rows}
    scores = {name: each.outcome.score(objective) for name, each in tested.items()}
    shifted = isinstance(program.rule, Restricted) and program.rule.offsets is not None
    return TestFigures(
        accuracy=chosen.score(objective),
        rows=int(chosen.counted.sum()),
        left_out=len(rows) - int(chosen.counted.sum()),
        also_in_pool=sum(example.content in in_pool for example in written),
        shortened=chosen.shortened,
        accuracy_with_offsets=scores["prompt"] if shifted else None,
        random=scores.get("random"),
        macro_f1=chosen.score(MACRO_F1) if pool.layout.answers else None,
        generated_accuracy=scores.get("generated"),
        invalid_answers=tested["generated"].invalid if "generated" in tested else None,
    )
