"""Read one expression each, such as a softmax or a variance, for the patterns that hold it."""
