// Group a step's items by the matrix that they use, so that a product reads each expert once for MEMBERS tokens.
#include "megakernel/phase.cuh"

// A row of `table` is a matrix, then its items, padded with ITEMS. The rows in use come first. `leads` is scratch.
template <u32 ITEMS, u32 GROUPS, u32 MEMBERS> DEVICE void group_items(const u32* matrices, u32* leads, u32* table) {
  constexpr u32 TURNS = ceil_div(ITEMS, u32(THREADS));
  constexpr u32 NO_LEAD = ~0u;
  u32 ranks[TURNS] = {};  // Among the items of the same matrix. Every MEMBERS-th of those leads a group.
  for (u32 i = threadIdx.x; i < GROUPS * (1 + MEMBERS); i += THREADS) table[i] = ITEMS;
  UNROLL for (u32 turn = 0, i = threadIdx.x; turn < TURNS; ++turn, i += THREADS) {
    if (i >= ITEMS) break;
    _Pragma("unroll 16") for (u32 j = 0; j < ITEMS; ++j) ranks[turn] += j < i && matrices[j] == matrices[i];
    leads[i] = ranks[turn] % MEMBERS ? NO_LEAD : matrices[i];
  }
  __syncthreads();
  UNROLL for (u32 turn = 0, i = threadIdx.x; turn < TURNS; ++turn, i += THREADS) {
    if (i >= ITEMS) break;
    u32 group = ranks[turn] / MEMBERS;  // And before those come the groups of all lower matrices.
    _Pragma("unroll 16") for (u32 j = 0; j < ITEMS; ++j) group += leads[j] < matrices[i];
    u32* row = table + group * (1 + MEMBERS);
    row[1 + ranks[turn] % MEMBERS] = i;
    if (ranks[turn] % MEMBERS == 0) row[0] = matrices[i];
  }
}
