"""The default method. Start at `method.py`; every tunable number is in `tuning.py`."""
