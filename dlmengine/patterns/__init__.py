"""`regex` and `schema`: from a JSON Schema to a regex, and from that to an automaton of tokens."""
