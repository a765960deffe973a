"""A program is how a row gets its label: the wording, the demonstrations and the decision rule."""
