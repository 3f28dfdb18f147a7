"""Constrained output: from a schema, a regex, choices or a grammar, to the tokens that fit."""
