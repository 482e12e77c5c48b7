"""Each op's meaning in NumPy float64. Nothing here may import the code that it checks."""
