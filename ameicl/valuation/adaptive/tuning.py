"""The adaptive method's tunable numbers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Each was chosen by hand on gpt2 with SST-2 and AG News, unless another origin is named."""

    # Budget
    paper_prompts: int = 1000  # the paper's 100 subsets of 10 prompts
    paper_share: float = 0.096  # the aim: a little under a tenth of the paper's cost
    usual_queries: int = 100  # dev queries that this comparison counts, at most
    enough_tokens: int = 400_000  # past this, the default tapers to half
    update_share: float = 0.25  # of the earlier run
    least_share: float = 0.2  # of the default, beside showing each example; half in an update
    cover_margin: float = 1.1  # on the estimated cost of showing each example
    # Pilot. Each stage's share is of the tokens left when it starts.
    pilot_share: float = 0.14
    pilot_prompts: tuple[int, int, int] = (6, 10, 40)  # fewest, with `usual_queries`, most
    fewest_queries: int = 8
    evaluation_share: float = 0.65  # of the dev set, if the pool has no fresh queries to spare
    most_components: int = 6
    # Rare classes, under a macro objective
    rare_share: float = 0.8  # of an even share, at least; near Neyman's allocation for F1 at 90/10
    borrowed_share: float = 1 / 3  # of a class's spare rows, at most; a guess, not tuned
    # Race
    fewest_anchors: int = 2
    anchors: tuple[int, int] = (8, 6)  # for two classes, and for more
    thrift: float = 0.5  # the power of an anchor's tokens that counts as its cost
    anchor_wear: float = 0.5  # of that cost, added for each trial that has asked it
    cover_share: float = 0.41  # at most, unless the pool needs more
    cover_parts: tuple[int, int] = (6, 30)  # with anchors of their own: at most, and least prompts
    race_share: float = 0.33
    useful_race: int = 160  # prompts; a shorter race leaves tokens to the local search
    rounds: int = 4  # and one more for each fourfold of `usual_pool`
    usual_pool: int = 1000
    looks: tuple[float, int] = (1.5, 24)  # at one example: in the first round, and at most
    last_round: float = 1.6  # survivors, in stable sets
    # Regression
    l1_ratio: float = 0.05  # in the search, which must follow weak evidence on single examples
    update_l1_ratio: float = 0.01  # while the penalties are estimated
    value_l1_ratio: float = 0.5  # for the values, which repeat better without it; the paper's
    block_shares: tuple[float, ...] = (0.2, 0.1, 0.08, 0.07, 0.3)  # expected, of the variance
    prior_weight: float = 2.0  # of that expectation, in well-measured coefficients
    value_updates: int = 4  # of the penalties, for the final values
    most_label_orders: int = 64  # that get an intercept each
    most_classes_with_features: int = 8
    # Surrogate
    most_averaged_orders: int = 6  # past this, values take the orders' biases to be Gaussian
    context_prompts: int = 400  # random prompts that an example's effect is averaged over
    kept_per_step: tuple[float, float] = (0.6, 0.9)  # in backward elimination: early, and late
    late_steps: int = 6  # start at this multiple of the number to keep
    smoothing: float = 0.45  # noise added to margins, as a share of their spread
    # Local search
    search_anchors: tuple[int, int] = (14, 8)
    search_share: float = 0.53
    full_evaluation_share: float = 0.22  # of the stage's tokens
    generations: int = 5
    parents: int = 8
    proposals: int = 3000  # mutations in a generation; a third as many random prompts join them
    most_children: int = 200
    shortlist: int = 3  # examples that may enter a prompt, in stable sets
    donor_prompts: int = 32  # leaders whose examples may enter too
    choice: int = 20  # leaders considered for each one of a varied selection
    swap_rate: float = 0.05
    inherited: float = 0.6  # of a parent's residual, after a replacement; half after a swap
    finalists: int = 60
    # Successive halving
    entrants: tuple[int, ...] = (12, 6, 3)
    halving_share: float = 0.98
    calls_per_random_prompt: int = 8
    selected_weight: float = 0.4  # of a query that chose the finalists, against a fresh one
