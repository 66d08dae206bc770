// The block that runs a generated Body: its size, and its shared memory.
#include "ptx.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

template <class T> DEVICE T* local(int offset) { return reinterpret_cast<T*>(shared_bytes() + offset); }
