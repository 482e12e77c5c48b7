"""The Mosaic GPU programs. They import Pallas, so they are imported only when a kernel runs."""
