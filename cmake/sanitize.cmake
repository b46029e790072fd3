# Stages that are not listed keep their usual flags, so that ccache already has their objects.
set(KILNRT_SANITIZE "" CACHE STRING "The stages to build with AddressSanitizer and UBSan")

if(KILNRT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  foreach(stage IN LISTS KILNRT_SANITIZE)
    target_compile_options(kilnrt_${stage} PRIVATE ${sanitizers} -O0 -g1)
  endforeach()
  target_link_options(kilnrt PUBLIC ${sanitizers})
endif()
