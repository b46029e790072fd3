# The CPU back end's inner loops. They round as written, and their integers wrap around.
file(GLOB simd_sources CONFIGURE_DEPENDS src/kilnrt/cpu/simd/*.cpp)
set(hot_sources scan_sort.cpp tile/interpreter.cpp tile/memory.cpp convolution/winograd.cpp
                convolution/transposed.cpp gemm/narrow.cpp attention/one_query.cpp threads/team.cpp)
list(TRANSFORM hot_sources PREPEND src/kilnrt/cpu/)
set_source_files_properties(${simd_sources} ${hot_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-O2;-ffp-contract=off;-fwrapv;-fno-math-errno;-Wno-psabi")

# Another build of the simd folder, for processor.cpp to choose at run time.
function(kilnrt_instruction_set name)
  add_library(kilnrt_${name} OBJECT ${simd_sources})
  target_include_directories(kilnrt_${name} PRIVATE src)
  target_compile_definitions(kilnrt_${name} PRIVATE KILNRT_ISA=${name})
  target_compile_options(kilnrt_${name} PRIVATE -Wall -Wextra -fno-semantic-interposition ${ARGN})
  set_target_properties(kilnrt_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_sources(kilnrt_stages INTERFACE $<TARGET_OBJECTS:kilnrt_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  kilnrt_instruction_set(avx2 -march=x86-64-v3)
  kilnrt_instruction_set(avx512 -march=x86-64-v4 -mavx512bf16)
endif()
