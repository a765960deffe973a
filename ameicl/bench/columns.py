"""The columns of each benchmark's table, with their formats, for the terminal and the docs."""

ACCURACIES = dict.fromkeys(("mean", "std", "worst", "ordered_mean", "single"), ".1f")
COMPARE = {"method": "", "tokens": ",.0f", **ACCURACIES}
COST = {
    "method": "",
    "calls": ",",
    "tokens": ",",
    "device_seconds": ",.1f",
    "projected_seconds": ",.1f",
    "device_hours": ".4f",
}
STUDY = {"level": "", **COMPARE, "mse": ".2g"}
EXAMPLES = {"row": "d", "value": ".2f", "length": "d", "perplexity": ".1f"}
VALUES = {
    "method": "",
    "tokens": ",.0f",
    "agreement": ".2f",
    "top_overlap": ".0%",
    "gap": "+.1f",
    "gap_stderr": ".1f",
    "correlation": ".2f",
    "reliability": ".2f",
    "corrected": ".2f",
    "coverage": ".0%",
    "value_auc": ".2f",
    "doubt_auc": ".2f",
    "flips_in_prompt": ".1f",
    "flips_in_stable_set": ".1f",
    "single": ".1f",
}
