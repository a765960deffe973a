"""Sampling designs, utilities, Elastic Net and selection.

This package is handed a scoring callable and never imports torch.
"""
