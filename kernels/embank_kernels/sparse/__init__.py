"""Sparse arrays, their canonical form, and their softmax."""
