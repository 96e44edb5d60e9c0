"""The compiler of CPU kernels: Python that writes LLVM IR, and its machine code as a function.

`values` and `builder` write the IR, and `compile` turns it into machine code for the processor that
`host` chooses. `entry` makes that callable from Python, `memo` keeps it in memory, and `cache` on
disk. The kernels themselves are in `cpu`.
"""
