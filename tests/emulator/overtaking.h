// Run a megakernel's blocks in the worst order that their waits allow, so that a missing wait gives a wrong result.
//
// Blocks become resident in order, as on a GPU. The last resident block that can run always does, so a block overtakes
// every earlier one that it does not wait for. One that must wait is copied aside, with its threads' stacks.
namespace emulator {

constexpr unsigned RESIDENT = 128;

// Visit all that belongs to the running block.
template <class F> void each_part_of_block(unsigned threads, unsigned shared_size, F visit) {
  visit(fibers, threads * sizeof(Fiber));
  visit(&block, sizeof block);
  visit(warps, sizeof warps);
  visit(slots, (threads + 31) / 32 * sizeof slots[0]);
  visit(shared, shared_size + GUARD);
  for (unsigned i = 0; i < threads; ++i) visit(fibers[i].deepest, fibers[i].stack + STACK - fibers[i].deepest);
}

static char* save_block(unsigned threads, unsigned shared_size) {
  size_t total = 0;
  each_part_of_block(threads, shared_size, [&](void*, size_t size) { total += size; });
  char *copy = static_cast<char*>(malloc(total)), *at = copy;
  each_part_of_block(threads, shared_size, [&](void* part, size_t size) { memcpy(at, part, size), at += size; });
  return copy;
}

static void restore_block(const char* at, unsigned threads, unsigned shared_size) {
  each_part_of_block(threads, shared_size, [&](void* part, size_t size) { memcpy(part, at, size), at += size; });
}

struct Resident {
  unsigned number;
  char* saved;  // Or null, if it has not started.
  Awaited awaited;
  bool can_run() const { return !saved || *awaited.counter >= awaited.target; }
};

static Status launch_overtaking(void (*kernel)(), void** values, const dim3* sizes, unsigned shared_size) {
  body = kernel, arguments = values, gridDim = sizes[0], blockDim = sizes[1];
  const unsigned threads = blockDim.x;
  start_block(threads, shared_size);
  char* const fresh = save_block(threads, shared_size);
  Resident resident[RESIDENT];
  unsigned count = 0, admitted = 0;
  Status status = FINISHED;
  while (status == FINISHED && (count || admitted < gridDim.x)) {
    while (count < RESIDENT && admitted < gridDim.x) resident[count++] = {admitted++};
    int last = count - 1;
    while (last >= 0 && !resident[last].can_run()) --last;
    if (last < 0) {
      status = DEADLOCK;
      break;
    }
    Resident& chosen = resident[last];
    restore_block(chosen.saved ? chosen.saved : fresh, threads, shared_size);
    free(std::exchange(chosen.saved, nullptr));
    blockIdx = {chosen.number, 0, 0};
    awaited = {};
    ++other_blocks.round;
    status = run_block(threads, shared_size);
    if (status == DEADLOCK && awaited.counter) {
      chosen = {chosen.number, save_block(threads, shared_size), awaited};
      status = FINISHED;
    } else {
      memmove(&chosen, &chosen + 1, (--count - last) * sizeof(Resident));
    }
  }
  for (unsigned i = 0; i < count; ++i) free(resident[i].saved);
  restore_block(fresh, threads, shared_size);
  free(fresh);
  return status;
}

}  // namespace emulator
