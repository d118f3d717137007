#include "cuda/device/norm_epilogue.h"
#include "cuda/device/word_kernel.h"

namespace pc::gpu {
namespace {

template <class Algorithm, class Sum>
WordNormKernel kernel_for_ranks(int ranks) {
  constexpr Collective kAllReduce = Collective::kAllReduce;
  using Epilogue = NormEpilogue<Sum>;
  // See WordForm::of_norm(). A form for two ranks has one shot.
  if constexpr (std::is_same_v<Sum, BFloat16Sum>) {
    return word_kernel_for<kAllReduce, Algorithm, Sum, WordNormArgs, Epilogue>(ranks);
  } else {
    if (ranks == 2) return word_kernel<kAllReduce, OneShot, 2, Sum, WordNormArgs, Epilogue>;
    return word_kernel<kAllReduce, Algorithm, kAnyRanks, Sum, WordNormArgs, Epilogue>;
  }
}

}  // namespace

WordNormKernel word_norm_kernel(WordForm form, KernelFamily family) {
  return kernel_of_sum(family, [&](auto sum) {
    using Sum = decltype(sum);
    return form.has_two_shots ? kernel_for_ranks<TwoShot, Sum>(form.ranks)
                              : kernel_for_ranks<OneShot, Sum>(form.ranks);
  });
}

}  // namespace pc::gpu
