// From what a call has at run time to the types that a kernel is instantiated for.
#pragma once

#include <stdexcept>

#include "core/problem.h"
#include "core/type_list.h"
#include "cuda/device/mma/config.h"

namespace jax_attn::cuda {

// Calls `visit` with a value of the first of the variants that `fits`. The kernel's Support has
// promised that there is one.
template <class Variants, class Fits, class Visit>
void with_variant(Variants variants, Fits fits, Visit visit) {
  if (!with_first(variants, fits, visit)) throw std::logic_error("no variant takes the call");
}

// For a kernel that may decline a call: whether a variant `fits`, and `launch` then took it.
template <class Variants, class Fits, class Launch>
bool try_variant(Variants variants, Fits fits, Launch launch) {
  bool is_launched = false;
  with_first(variants, fits, [&](auto variant) { is_launched = launch(variant); });
  return is_launched;
}

// For tiles that have a head size, a value size and features.
template <class Tiles>
bool holds(const Problem& problem) {
  return problem.head_size <= Tiles::kHeadSize && problem.value_head_size <= Tiles::kValueSize &&
         Tiles::Features::serves(problem);
}

template <class Visit>
void with_arithmetic(const Problem& problem, Visit visit) {
  using mma::Arithmetic;
  if (problem.element_type == ElementType::kFloat32 && problem.full_precision) {
    return visit(Arithmetic<float, true>{});
  }
  with_element(problem.element_type, [&]<class Element>(Element) { visit(Arithmetic<Element>{}); });
}

// Calls `visit` with a value of the 16-bit element type, and with the smallest HeadSize that fits.
template <class HeadSizes, class Visit>
void with_element_and_head_size(const Problem& problem, HeadSizes sizes, Visit visit) {
  with_narrow_element(problem.element_type, [&](auto element) {
    with_variant(
        sizes, [&](auto head) { return problem.widest_head() <= head.kSize; },
        [&](auto head) { visit(element, head); });
  });
}

}  // namespace jax_attn::cuda
