"""One call of an op, and what derivatives and `vmap` make of it."""
