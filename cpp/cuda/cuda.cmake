set(CMAKE_CUDA_COMPILER "${nvcc}")
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

# nvcc from PyPI keeps its libraries in lib/, and looks for them in lib64/.
cmake_path(GET nvcc PARENT_PATH nvcc_directory)
if(EXISTS "${nvcc_directory}/../lib/libcudart_static.a")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${nvcc_directory}/../lib\"")
endif()
enable_language(CUDA)

add_library(cuda_sm90 OBJECT cpp/cuda/sm90/forward.cu cpp/cuda/sm90/backward.cu)
target_link_libraries(cuda_sm90 PRIVATE core)

add_extension(_cuda cpp/ffi/cuda_module.cc cpp/cuda/dispatch.cc cpp/cuda/runtime.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE cuda_sm90)
