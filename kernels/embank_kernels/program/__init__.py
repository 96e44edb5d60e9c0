"""An optimizer or an expression as a graph of nodes, which every back end renders as a kernel.

`graph` defines and validates it. `interpret` runs it with NumPy, as the reference for the kernels.
`pieces` cuts a large one into functions that compile quickly.
"""
