"""The CUDA back end. Only `open_device` imports it, because it needs CuPy."""
