add_extension(_cpu cpp/ffi/cpu_module.cc cpp/cpu/append.cc cpp/cpu/dispatch.cc cpp/cpu/parallel.cc)

# The kernels are built once per instruction set, and dispatch.cc picks one at run time.
function(add_cpu_kernels instruction_set)
  add_library(cpu_${instruction_set} OBJECT cpp/cpu/kernels.cc)
  target_link_libraries(cpu_${instruction_set} PRIVATE core)
  target_compile_definitions(cpu_${instruction_set}
                             PRIVATE JAX_ATTN_INSTRUCTION_SET=${instruction_set})
  target_compile_options(cpu_${instruction_set} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_link_libraries(_cpu PRIVATE cpu_${instruction_set})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_kernels(neon)
else()
  add_cpu_kernels(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
