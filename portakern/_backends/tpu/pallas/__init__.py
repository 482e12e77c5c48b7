"""The TPU kernels' Pallas code. Importing any of it imports Pallas."""
