"""Sparse arrays and their softmax.

`arrays` has the types that callers see. `canonical` checks one and makes its indices sorted and
unique, and `softmax` groups its entries along an axis for the device's kernel.
"""
