# NVRTC compiles the kernels to files that the module loads through the driver. The module itself is
# ordinary C++, so the build needs no toolkit, and the kernels are the same for every host.
set(build_platform "${PROJECT_SOURCE_DIR}/tools/build_platform.py")
set(nvrtc "${PROJECT_SOURCE_DIR}/tools/nvrtc.py")
ask_python(architectures "${build_platform}" architectures)
ask_python(cuda_major "${build_platform}" cuda)
ask_python(cuda_version "${nvrtc}" ${cuda_major})

add_extension(_cuda cpp/ffi/cuda_module.cc cpp/cuda/host/compiled.cc cpp/cuda/host/driver.cc
              cpp/cuda/host/images.cc cpp/cuda/host/probe.cc cpp/cuda/host/runtime.cc)
target_link_libraries(_cuda PRIVATE launchers ${CMAKE_DL_LIBS})
list(JOIN architectures " " architecture_names)
target_compile_definitions(_cuda PRIVATE JAX_ATTN_ARCHITECTURES="${architecture_names}"
                                         JAX_ATTN_CUDA_VERSION=${cuda_version})

# For the kernels that are compiled at run time.
install(DIRECTORY cpp/core cpp/gpu DESTINATION jax_attn/_include PATTERN host EXCLUDE)
install(DIRECTORY cpp/cuda/device cpp/cuda/nvrtc DESTINATION jax_attn/_include/cuda)

# Compiles the lists in a folder, for each of the architectures that follow its name.
function(add_cuda_kernels folder)
  file(GLOB lists CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cpp/cuda/lists/${folder}/*.cu")
  foreach(architecture ${ARGN})
    file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/_images/${architecture}")
    string(REGEX REPLACE "^[0-9].*" cubin extension ${architecture})
    foreach(source ${lists})
      cmake_path(GET source STEM name)
      set(stem "${PROJECT_BINARY_DIR}/_images/${architecture}/${folder}_${name}")
      set(files "${stem}.${extension}" "${stem}.txt" "${stem}.log")
      add_custom_command(
        OUTPUT ${files}
        COMMAND "${Python_EXECUTABLE}" "${nvrtc}" ${cuda_major} ${architecture} "${source}" "${stem}"
        DEPENDS "${source}" "${nvrtc}"
        DEPFILE "${stem}.d"
        COMMENT "Compiling ${folder}/${name}.cu for ${architecture}"
        VERBATIM)
      target_sources(cuda_images PRIVATE ${files})
      install(FILES ${files} DESTINATION jax_attn/_images/${architecture})
    endforeach()
  endforeach()
endfunction()
add_custom_target(cuda_images ALL)

foreach(folder sm80 decoding passes probes)
  add_cuda_kernels(${folder} ${architectures})
endforeach()
if(90 IN_LIST architectures)
  add_cuda_kernels(sm90 90a)
  foreach(folder swiglu fp8 sm120)
    add_cuda_kernels(${folder} 90)
  endforeach()
endif()
if(120 IN_LIST architectures)
  add_cuda_kernels(fp8 120a)
  add_cuda_kernels(sm120 120a)
endif()

# Portable code for 100 also runs on 103, so such a build has the Blackwell kernels for both.
if(100 IN_LIST architectures)
  add_cuda_kernels(sm100 100a 103a)
  add_cuda_kernels(swiglu 100)
  add_cuda_kernels(fp8 100)
elseif(103 IN_LIST architectures)
  add_cuda_kernels(sm100 103a)
  add_cuda_kernels(swiglu 103)
  add_cuda_kernels(fp8 103)
endif()
