"""Baselines, the paper's studies, speed and GPU-hours. Only the command line imports this."""
