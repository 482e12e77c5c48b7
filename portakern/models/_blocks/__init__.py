"""The blocks, the readers of settings and the rows of weights that families share."""
