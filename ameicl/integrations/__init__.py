"""A run in the formats and frameworks of other tools."""
