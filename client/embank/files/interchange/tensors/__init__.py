"""Files of named arrays: safetensors, NumPy, PyTorch and Hugging Face. None is ever unpickled."""
