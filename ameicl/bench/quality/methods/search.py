"""Random prompts, plain search, and ameicl's two methods."""

from dataclasses import replace

import numpy as np

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.programs.embedding import load_embedder
from ameicl.run.experiment import Experiment, Findings
from ameicl.valuation.methods import Method, find_method
from ameicl.valuation.paper import Paper
from ameicl.valuation.sampling import balanced_prompts, ordered_prompts


def zero_shot(arena: Arena) -> Selection:
    return Selection([], single=[])


def vanilla(arena: Arena) -> Selection:
    return arena.select(arena.draw())


def random_subset(arena: Arena) -> Selection:
    return arena.by_scores(arena.rng("ties").random(arena.problem.size))


def adaptive_tokens(arena: Arena) -> int:
    """What the adaptive method spends on this pool and seed. Nobody is charged for finding out."""
    if arena.adaptive_tokens is None:
        valued(arena, "adaptive")
        arena.scorer.reset_usage()
    assert arena.adaptive_tokens is not None
    return arena.adaptive_tokens


def best_of_n_prompts(arena: Arena) -> np.ndarray:
    """As many random prompts as the adaptive method's tokens pay for on the whole dev set."""
    problem, budget = arena.problem, adaptive_tokens(arena)
    cost = replace(arena.pool, counts_necessary=False).cost
    most = 2 + int(1.5 * budget / (problem.prompt_tokens + problem.query_tokens[arena.dev].sum()))
    prompts = balanced_prompts(arena.rng("best-of-n"), problem.by_class(), problem.shots, most)
    spent = np.cumsum([cost(prompt[None], arena.dev[None]) for prompt in prompts])
    return prompts[: max(1, int((spent <= budget).sum()))]


def best_of_n(arena: Arena) -> Selection:
    trial = arena.on_dev(best_of_n_prompts(arena))
    ranked = trial.prompts[np.argsort(-arena.accuracies(trial), kind="stable")]
    return arena.select(ranked[: arena.protocol.prompts], ranked[0], candidates=len(ranked))


def many_shot(arena: Arena) -> Selection:
    """The largest multiple of the classes that fits beside the longest test query."""
    problem, window = arena.problem, arena.pool.window
    longest = min(max(map(window.body_tokens, arena.test)), arena.engine.info.context // 2)
    most = min(arena.protocol.many_shots, problem.size) // problem.classes * problem.classes
    for shots in range(most, problem.shots, -problem.classes):
        drawn = balanced_prompts(
            arena.rng("many"), problem.by_class(), shots, arena.protocol.prompts
        )
        selection = arena.select(drawn, shots=shots)
        if min(window.room(p, 1, arena.pool.answer_tokens) for p in selection.prompts) >= longest:
            return selection
    return arena.select(arena.draw(), shots=problem.shots)


def method_of(arena: Arena, name: str) -> Method:
    """One of ameicl's methods, at the size that the protocol gives it."""
    method = find_method(name)
    return replace(method, subsets=arena.protocol.subsets) if isinstance(method, Paper) else method


def experiment(arena: Arena, method: Method) -> Findings:
    """The one place where the benchmarks run a method of ameicl's own."""
    settings = arena.settings
    if isinstance(method, Paper):  # it has its subsets in place of a budget, and reads no pool
        plan = Experiment.plan(arena.pool, replace(settings, budget=None), method=method)
    else:
        plan = Experiment.plan(arena.pool, settings, (), method, load_embedder(settings.embedder))
    found = plan.run()
    arena.scorer.usage = found.usage
    return found


def selection_of(arena: Arena, found: Findings) -> Selection:
    # The method may have guessed the labels of an unlabelled pool.
    arena, values = Arena(found.pool, arena.test, arena.settings, arena.protocol), found.values
    details = {"eps": values.eps, "signal": found.search.signal}
    chosen = arena.stable(values.stable_set, values.prompt, values.value, **details)
    if values.stable_order is not None:
        members, count = arena.problem.by_class(values.stable_set), arena.protocol.prompts
        ordered = ordered_prompts(arena.rng("order"), members, values.stable_order, count)
        chosen = replace(chosen, ordered=list(map(arena.demonstrations, ordered)))
    doubt = found.survey.doubt if found.survey else None
    return replace(chosen, stderr=values.stderr, doubt=doubt, eps=values.eps)


def valued(arena: Arena, name: str) -> Selection:
    found = experiment(arena, method_of(arena, name))
    if name == "adaptive":
        arena.adaptive_tokens = round(found.usage.tokens)
    return selection_of(arena, found)
