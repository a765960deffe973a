"""How good each method's prompts are, and what they cost."""
