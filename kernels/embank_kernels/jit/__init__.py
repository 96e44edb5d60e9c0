"""The compiler of CPU kernels: Python that writes LLVM IR, and its machine code as a function.

`values` and `builder` write the IR, `compile` turns it into machine code, which `cache` keeps on
disk, and `entry` makes that callable from Python. The kernels themselves are in `cpu`.
"""
