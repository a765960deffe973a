"""From files and data frames to examples, and from examples to prompt text."""
