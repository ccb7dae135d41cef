"""The opponent on a GPU: first-visit Q as one hand-written CUDA kernel. It needs CuPy.

Each thread runs whole episodes, and stops them at `max_steps`. It has no V and no standard errors.
"""

import cupy as cp
import numpy as np

from benchmarks.opponents import alias_tables

BLOCKS, THREADS = 1056, 256

SOURCE = r"""
typedef unsigned int u32;
typedef unsigned long long u64;
#define SMALL (S * A <= 4096)  // the table fits shared memory, and a bit set finds first visits
#define GAP 0x9E3779B97F4A7C15ULL

__device__ __forceinline__ u64 mix(u64 z) {
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

extern "C" __global__ void run(
    const u32* keep, const int* links, const float* gains, const int* starts, int num_starts,
    const int* greedy, u32 explore, int episodes, u64 seed, double* sums, u64* steps) {
#if SMALL
  __shared__ float table[2 * S * A];
  u32 seen[(S * A + 31) / 32] = {};
  for (int i = threadIdx.x; i < 2 * S * A; i += blockDim.x) table[i] = 0;
  __syncthreads();
#endif
  int path[LONGEST];
  float rewards[LONGEST];
  u64 counter = mix((seed << 32) + blockIdx.x * blockDim.x + threadIdx.x + 1), taken = 0;
  for (int episode = 0; episode < episodes; episode++) {
    int state = starts[__umulhi(mix(counter += GAP) >> 32, num_starts)], length = 0;
    while (length < LONGEST && state >= 0) {
      u64 z = mix(counter += GAP), scaled = (z >> 32) * K;
      int pair = state * A + ((z & 0xFFFF) < explore ? ((u32)z >> 16) * A >> 16 : greedy[state]);
      int slot = pair * K + (scaled >> 32), outcome = 2 * slot + ((u32)scaled >= keep[slot]);
      bool again = false;
#if SMALL
      again = seen[pair >> 5] >> (pair & 31) & 1;
      seen[pair >> 5] |= 1u << (pair & 31);
#else
      for (int t = 0; t < length; t++) again |= path[t] == pair;
#endif
      path[length] = again ? -1 : pair;
      rewards[length++] = gains[outcome];
      state = links[outcome];
    }
    taken += length;
    float total = 0;
    for (int t = length - 1; t >= 0; t--) {
      total = rewards[t] + (float)DISCOUNT * total;
      int pair = path[t];
      if (pair < 0) continue;
#if SMALL
      seen[pair >> 5] = 0;
      atomicAdd(table + 2 * pair, total);
      atomicAdd((u32*)table + 2 * pair + 1, 1u);
#else
      atomicAdd(sums + 2 * pair, (double)total);
      atomicAdd(sums + 2 * pair + 1, 1.0);
#endif
    }
  }
  atomicAdd(steps, taken);
#if SMALL
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * S * A; i += blockDim.x)
    atomicAdd(sums + i, i & 1 ? (double)((u32*)table)[i] : (double)table[i]);
#endif
}
"""


def opponent(env, job):
    """Return `run(episodes, seed) -> (q, steps)`. Starts are uniform over the possible ones."""
    states, actions, width = env.probs.shape
    starts = np.flatnonzero(env.start_probs)
    model = *map(cp.asarray, alias_tables(env)), cp.asarray(starts, "int32"), np.int32(len(starts))
    policy = cp.asarray(job.greedy, "int32"), np.uint32(job.epsilon * 65536)
    sizes = {
        "S": states,
        "A": actions,
        "K": width,
        "LONGEST": env.max_steps,
        "DISCOUNT": env.discount,
    }
    header = "".join(f"#define {name} {value}\n" for name, value in sizes.items())
    kernel = cp.RawKernel(header + SOURCE, "run")

    def run(episodes, seed):
        sums, steps = cp.zeros((states, actions, 2)), cp.zeros(1, "uint64")
        each = np.int32(-(-episodes // (BLOCKS * THREADS)))
        kernel((BLOCKS,), (THREADS,), (*model, *policy, each, np.uint64(seed), sums, steps))
        return (sums[..., 0] / cp.maximum(sums[..., 1], 1)).get(), int(steps.get()[0])

    return run
