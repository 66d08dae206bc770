"""Write CUDA C++ for the values of a graph."""
