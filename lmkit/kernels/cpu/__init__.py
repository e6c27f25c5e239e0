"""lmkit's own C++ kernels, and oneDNN's."""
