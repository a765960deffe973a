"""`ameicl serve`: an engine behind HTTP."""
