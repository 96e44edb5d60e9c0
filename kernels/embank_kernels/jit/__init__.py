"""The compiler of CPU kernels: Python that writes LLVM IR, and its machine code as a function.

The kernels themselves are in `cpu`.
"""
