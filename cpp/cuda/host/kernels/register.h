// Compiles kernels into the module. Each file here lists some in a Registration.
#pragma once

#include <type_traits>

#include "core/element.h"
#include "core/type_list.h"
#include "cuda/device/entry.h"
#include "cuda/host/registry.h"

namespace jax_attn::cuda {

template <class Kernel>
void launch_entry(const char* name, Grid grid, cudaStream_t stream, const void* params) {
  Launch shape{
      .blocks = grid.blocks,
      .threads = grid.threads,
      .starts_early = Kernel::kStartsEarly && was_compiled_for_hopper_or_later(entry<Kernel>),
      .cluster_blocks = Kernel::kClusterBlocks};
  if constexpr (!std::is_void_v<typename Kernel::Storage>) {
    shape.shared_bytes = grid.storages * sizeof(typename Kernel::Storage);
  }
  launch(name, entry<Kernel>, shape, stream, *static_cast<const typename Kernel::Params*>(params));
}

template <class... Kernels>
void add() {
  (add_kernel(typeid(Kernels), {kernel_name(typeid(Kernels)), launch_entry<Kernels>}), ...);
}

// Calls `add_kernels` once, or with a value of each type of a list, or of each pair from two lists.
struct Registration {
  template <class AddKernels>
  explicit Registration(AddKernels add_kernels) {
    add_kernels();
  }

  template <class List, class AddKernels>
  Registration(List list, AddKernels add_kernels) {
    for_each_type(list, add_kernels);
  }

  template <class Outer, class Inner, class AddKernels>
  Registration(Outer outer, Inner inner, AddKernels add_kernels) {
    for_each_type(outer, [&](auto first) {
      for_each_type(inner, [&](auto second) { add_kernels(first, second); });
    });
  }
};

}  // namespace jax_attn::cuda
