"""The CPU back end: kernels written as LLVM vector code, and compiled for this processor.

`device` presents them as a `Device`. A function marked `@kernel` writes code instead of running it;
`jit.builder` explains how to read one. Kernels check no bounds, so their callers do.
"""
