"""How fast prompts are scored, beside other engines."""
