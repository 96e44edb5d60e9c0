"""The CPU back end: kernels written as LLVM vector code, compiled for the machine in hand."""
