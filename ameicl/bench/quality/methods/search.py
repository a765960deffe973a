"""Random prompts, plain search, and ameicl's two methods."""

from dataclasses import replace

import numpy as np

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.engine.job import length
from ameicl.run.experiment import Experiment, planned_tokens, run_experiment
from ameicl.valuation import paper
from ameicl.valuation.sampling import balanced_prompts


def vanilla(arena: Arena) -> Selection:
    return arena.select(arena.draw())


def random_subset(arena: Arena) -> Selection:
    return arena.by_scores(np.zeros(arena.problem.size))


def best_of_n_prompts(arena: Arena) -> np.ndarray:
    """As many random prompts as the adaptive method's budget pays for on the whole dev set."""
    problem = arena.problem
    budget = planned_tokens(arena.bench, replace(arena.settings, method="adaptive"))
    most = 2 + int(1.5 * budget / (problem.prompt_tokens + problem.query_tokens[arena.dev].sum()))
    prompts = balanced_prompts(arena.rng("best-of-n"), problem.by_class(), problem.shots, most)
    spent = np.cumsum([arena.bench.cost(prompt[None], arena.dev[None]) for prompt in prompts])
    return prompts[: max(1, int((spent <= budget).sum()))]


def best_of_n(arena: Arena) -> Selection:
    trial = arena.on_dev(best_of_n_prompts(arena))
    ranked = trial.prompts[np.argsort(-arena.accuracies(trial), kind="stable")]
    return arena.select(ranked[: arena.protocol.prompts], ranked[0], candidates=len(ranked))


def many_shot(arena: Arena) -> Selection:
    """The largest multiple of the classes that fits beside the longest test query."""
    problem, prompter = arena.problem, arena.bench.prompter
    longest = max(prompter.count(prompter.query(example)) for example in arena.test)
    context = arena.scoring.engine.info.context - length(prompter.encoder.bos)
    room = (
        context
        - min(longest, context // 2)
        - arena.scoring.answer_tokens
        - prompter.turn_tokens
        - 2
    )
    most = min(arena.protocol.many_shots, problem.size) // problem.classes * problem.classes
    for shots in range(most, problem.shots, -problem.classes):
        drawn = balanced_prompts(
            arena.rng("many"), problem.by_class(), shots, arena.protocol.prompts
        )
        selection = arena.select(drawn, shots=shots)
        if max(prompter.count(prompter.prefix(prompt)) for prompt in selection.prompts) <= room:
            return selection
    return arena.select(arena.draw(), shots=problem.shots)


def experiment(arena: Arena, method: str, variant: paper.Settings | None = None) -> Experiment:
    variant = variant or paper.Settings(subsets=arena.protocol.subsets)
    settings = replace(arena.settings, method=method)
    if method == "paper":  # a budget is for the methods that take one; this has its subsets
        settings = replace(settings, budget=None)
    done = run_experiment(arena.bench, settings, variant=variant)
    arena.scoring.usage = done.usage
    return done


def _valued(arena: Arena, method: str) -> Selection:
    done = experiment(arena, method)
    values = done.values
    return arena.select(
        arena.draw(values.stable_set), values.prompt, eps=values.eps, signal=done.search.signal
    )


def published(arena: Arena) -> Selection:
    return _valued(arena, "paper")


def adaptive(arena: Arena) -> Selection:
    return _valued(arena, "adaptive")
