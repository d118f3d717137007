// Small kernels whose results and counts are known, for test_walker.py.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

extern "C" {

__global__ void arithmetic(uint64_t* out, uint64_t a, uint64_t b) {
  a += threadIdx.x;
  const auto x = static_cast<uint32_t>(a), y = static_cast<uint32_t>(b);
  const int64_t sa = a, sb = b;
  const int32_t sx = x, sy = y;
  const auto wide = [](auto value) { return static_cast<uint64_t>(value); };
  const uint64_t results[] = {a + b,
                              a - b,
                              a * b,
                              __umul64hi(a, b),
                              a / b,
                              a % b,
                              wide(sa / sb),
                              x / y,
                              wide(sx % sy),
                              a << (y & 63),
                              a >> (y & 63),
                              wide(sa >> (y & 63)),
                              (a << 4) + b,
                              wide(min(sa, sb)),
                              max(x, y),
                              wide(a < b) | wide(sa <= sb) << 1 | wide(sx > sy) << 2,
                              (a & ~b) ^ (b >> 7),
                              wide(__popcll(a) | __clzll(b) << 8 | __ffsll(a) << 16),
                              __byte_perm(x, y, 0x7250)};
  out += threadIdx.x * sizeof(results) / sizeof(uint64_t);
  for (const uint64_t result : results) *out++ = result;
}

__global__ void floats(uint64_t* out, float a, float b) {
  const __half2 halves = __floats2half2_rn(a, b);
  const __nv_bfloat162 brains = __floats2bfloat162_rn(a, b);
  const float results[] = {a + b,
                           a * b,
                           a / b,
                           sqrtf(fabsf(a)),
                           static_cast<float>(static_cast<double>(a) * b),
                           a < b ? a : -b,
                           __low2float(halves),
                           __high2float(__hadd2(halves, halves)),
                           __high2float(brains)};
  for (const float result : results) *out++ = __float_as_uint(result);
}

// Adds the threads' numbers, by shuffles, shared memory and a barrier.
__global__ void block_sum(uint64_t* out) {
  __shared__ uint32_t sums[32];
  uint32_t sum = threadIdx.x;
  for (int mask = 1; mask < 32; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < blockDim.x / 32) {
    atomicAdd(reinterpret_cast<unsigned long long*>(out), sums[threadIdx.x]);
  }
}

__global__ void rounds(volatile uint64_t* out, const volatile uint64_t* host, int count) {
#pragma unroll 1
  for (int round = 0; round < count; ++round) {
    __syncthreads();
    *out = *host;
    __threadfence();
    __threadfence_system();
    __syncthreads();
  }
}
}
