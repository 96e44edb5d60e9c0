"""Kernels that work through the spans of many tables in one call.

Each loops over the spans. Where the work depends on a table's width, type or rule, it calls the
kernel that was compiled for those, through an address. So the Python of a request is the same for
one table as for hundreds. `reading` and `updating` are the CPU's; the others serve every device.
"""
