"""What every op's cases, oracles and probes are made of, and how a kernel is tried on them.

An oracle is an op's meaning in NumPy float64. None may import the code that it checks.
"""
