// The files in this folder list the kernels that a build has. NVRTC compiles each into one cubin
// for each architecture, and cuda/host/images.h finds a kernel there by its type.
#pragma once

#include "core/element.h"
#include "core/type_list.h"
#include "cuda/lists/instantiate.h"

namespace jax_attn::cuda {

template <class... Kernels>
constexpr void add() {
  (instantiate<Kernels>(), ...);
}

// Calls `add_kernels` once, or with a value of each type of a list, or of each pair from two lists.
struct KernelList {
  template <class AddKernels>
  explicit constexpr KernelList(AddKernels add_kernels) {
    add_kernels();
  }

  template <class List, class AddKernels>
  constexpr KernelList(List list, AddKernels add_kernels) {
    for_each_type(list, add_kernels);
  }

  template <class Outer, class Inner, class AddKernels>
  constexpr KernelList(Outer outer, Inner inner, AddKernels add_kernels) {
    for_each_type(outer, [&](auto first) {
      for_each_type(inner, [&](auto second) { add_kernels(first, second); });
    });
  }
};

}  // namespace jax_attn::cuda
