# Clang compiles the device's side alone, to code objects that the module embeds and loads itself.
# That needs none of ROCm's headers or libraries, and the host's side is ordinary C++.
ask_python(hip_command "${PROJECT_SOURCE_DIR}/tools/hip_compiler.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tools/hip_compiler.py)

add_extension(_rocm cpp/ffi/rocm_module.cc cpp/rocm/runtime.cc)
target_link_libraries(_rocm PRIVATE launchers ${CMAKE_DL_LIBS})
list(GET hip_command 0 hip_compiler)
execute_process(COMMAND "${hip_compiler}" --version OUTPUT_VARIABLE banner)
string(REGEX MATCH "[A-Za-z ]*clang version [0-9.]+" hip_version "${banner}")
target_compile_definitions(_rocm PRIVATE JAX_ATTN_HIP_COMPILER="${hip_version}")

# Clang writes no list of dependencies when it compiles for the device alone.
file(GLOB_RECURSE headers cpp/core/*.h cpp/gpu/*.h cpp/rocm/*.h)
list(FILTER headers EXCLUDE REGEX "/host/")

foreach(name forward backward decoding passes)
  set(source "${PROJECT_SOURCE_DIR}/cpp/rocm/gfx942/${name}.hip")
  set(stem "${PROJECT_BINARY_DIR}/gfx942_${name}")
  add_custom_command(
    OUTPUT "${stem}.cc"
    COMMAND ${hip_command} "${source}" -o "${stem}.co"
    COMMAND "${CMAKE_COMMAND}" "-Dname=${name}" "-Dstem=${stem}" -P
            "${CMAKE_CURRENT_LIST_DIR}/embed.cmake"
    DEPENDS "${source}" ${headers} "${CMAKE_CURRENT_LIST_DIR}/embed.cmake"
    COMMENT "Building gfx942 code object ${name}"
    VERBATIM)
  target_sources(_rocm PRIVATE "${stem}.cc")
endforeach()
