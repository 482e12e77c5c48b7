"""One file for each `model_type`, named after it, with its `FAMILY`. See docs/families.md."""
