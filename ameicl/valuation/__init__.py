"""Objectives, and the methods that value examples. They are handed a scorer and need no torch."""
