// As one_kernel.cpp, for the norm: float32 by one_shot, as packets between two ranks.

#include "cuda/device/norm_epilogue.h"
#include "cuda/device/word_kernel.h"

pc::gpu::WordNormKernel pc::gpu::word_norm_kernel(WordForm, KernelFamily) {
  return word_kernel<Collective::kAllReduce, OneShot, 2, Float32Sum, WordNormArgs,
                     NormEpilogue<Float32Sum>>;
}
