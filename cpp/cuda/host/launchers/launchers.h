// Every launcher, with the calls that it supports. plan.cc chooses among them.
//
// A launcher picks a variant of its kernel, takes what that needs from the workspace, and enqueues
// it with the passes around it. One that returns false has enqueued nothing, and leaves the call to
// the next.
#pragma once

#include "core/append.h"
#include "core/buffers.h"
#include "core/plan.h"
#include "core/support.h"
#include "core/swiglu.h"
#include "cuda/device/wide/config.h"
#include "cuda/host/context.h"

namespace jax_attn::cuda {

// What the dense kernels of Hopper and of the portable family take, as built or compiled per call.
inline constexpr uint32_t kDenseFeatures = General::kAll | kPerCallFeatures;

inline constexpr uint32_t kServingFeatures =
    Serving::kAll | kScoreFunction | kPages | kReproducible | kCacheFeatures;
inline constexpr Support kServingSupport{"CUDA serving", kServingFeatures, 256, kMaxPosition};
inline constexpr Support kFloat32ServingSupport{"float32 CUDA serving", kServingFeatures | kFloat32,
                                                128, kMaxPosition};
bool sm90_serving(const Problem&, const ForwardBuffers&, Context);
bool sm80_serving(const Problem&, const ForwardBuffers&, Context);

Plan append(const AppendCall&, const Context&);

inline constexpr Support kDecodingSupport{
    "CUDA", General::kAll | kScoreFunction | kReproducible | kFloat32 | kPages, 256, kMaxPosition};
bool decoding_forward(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kFewKeysSupport{"few-keys", kPattern | kBias | kDropout, 128,
                                         kMaxPosition};
bool few_keys_forward(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kFewKeysBackwardSupport{
    "few-keys", kFewKeysSupport.features | kReproducible, 128, kMaxPosition};
bool few_keys_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm90FewKeysSupport{"few-keys", kFewKeysBackwardSupport.features, 64,
                                             kMaxPosition};
bool sm90_few_keys_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm80Support{"CUDA", kDenseFeatures | kReproducible | kFloat32, 256,
                                      kMaxPosition};
bool sm80_forward(const Problem&, const ForwardBuffers&, Context);
bool sm80_two_pass_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm80OnePassSupport{
    "one-pass", Biased::kAll | kAdditiveFunction | kMaskFunction | kBlockSummary, 128,
    kMaxPosition};
bool sm80_one_pass_backward(const Problem&, const BackwardBuffers&, Context);

// Whether it has a variant for just this call's bias, which loads that through shared memory.
bool sm80_stages_bias(const Problem&);

inline constexpr Support kSm90ForwardSupport{"sm90", kDenseFeatures | kReproducible, 256,
                                             kMaxPosition};
bool sm90_forward(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kSm90BackwardSupport{"sm90", kDenseFeatures, 256, kMaxPosition};
bool sm90_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm90SharedBiasSupport{"sm90", kBias | kMask, 64, kMaxPosition};
bool sm90_shared_bias_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm90TwoPassSupport{"sm90", kDenseFeatures | kReproducible, 128,
                                             kMaxPosition};
bool sm90_two_pass_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm90TangentSupport{"CUDA tangent", kPattern | kReproducible, 128,
                                             kMaxPosition};
bool sm90_tangent(const Problem&, const TangentBuffers&, Context);

inline constexpr Support kSm80TangentSupport{
    "CUDA tangent", kSm90TangentSupport.features | kFloat32, 128, kMaxPosition};
bool sm80_tangent(const Problem&, const TangentBuffers&, Context);

// For heads above 256.
inline constexpr Support kWideServingSupport{"CUDA serving", kServingFeatures, wide::kMaxHeadSize,
                                             kMaxPosition, wide::kMaxValueSize};
bool sm90_wide_serving(const Problem&, const ForwardBuffers&, Context);
bool sm80_wide_serving(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kWideSupport{"CUDA", kDenseFeatures | kReproducible, wide::kMaxHeadSize,
                                      kMaxPosition, wide::kMaxValueSize};
bool sm90_wide_forward(const Problem&, const ForwardBuffers&, Context);
bool sm80_wide_forward(const Problem&, const ForwardBuffers&, Context);
bool sm80_wide_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm90WideBackwardSupport{"sm90", kWideSupport.features,
                                                  wide::kMaxValueSize, kMaxPosition};
bool sm90_wide_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSelectedBackwardSupport{"CUDA top-k",
                                                  kSelectedKeys | kPages | kSmallPages | kLatent};
bool selected_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kSm100ServingSupport{
    "sm100", kSoftCap | kScoreFunction | kPages | kRagged | kSmallPages | kHeadsFirst | kLatent,
    256, kMaxPosition};
bool sm100_serving(const Problem&, const ForwardBuffers&, Context);

// Its kernel, for the requests that have so many rows.
void sm100_prefill(const Problem&, const ForwardBuffers&, Interval rows, Context);

inline constexpr Support kSm100ForwardSupport{"sm100", kDenseFeatures | kReproducible, 256,
                                              kMaxPosition};
bool sm100_forward(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kSm100BackwardSupport{"sm100", kDenseFeatures, 192, kMaxPosition, 128};
bool sm100_backward(const Problem&, const BackwardBuffers&, Context);

inline constexpr Support kFp8Support{"FP8", Plain::kAll | kFloat8 | kReproducible, 128,
                                     kMaxPosition};
bool sm120_fp8_forward(const Problem&, const ForwardBuffers&, Context);

inline constexpr Support kSm90Fp8Support{"FP8", kFp8Support.features | kPattern, 128, kMaxPosition};
bool sm90_fp8_forward(const Problem&, const ForwardBuffers&, Context);

// Of a call that asks for FP8, and that Hopper's kernel would take.
bool is_faster_in_16_bits(const Problem&, const Context&);

inline constexpr Support kSm100Fp8Support{"FP8", kSm90Fp8Support.features, 192, kMaxPosition, 128};
bool sm100_fp8_forward(const Problem&, const ForwardBuffers&, Context);

void sm90_swiglu(const SwigluCall&, Context);
void sm100_swiglu(const SwigluCall&, BlockScales, Context);

}  // namespace jax_attn::cuda
