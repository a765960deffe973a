"""A run for people to read: a summary in the terminal, and a page."""
