import os

# PyTorch reads these as it is imported, so they are set before any benchmark's imports.
os.environ["OMP_NUM_THREADS"] = "1"  # Every side gets one compute thread.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch gets huge pages, as embank does.
