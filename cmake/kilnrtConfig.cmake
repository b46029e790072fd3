# For find_package(kilnrt). Link kilnrt::c for the stable C API, or kilnrt::kilnrt for the C++ API too.
if(TARGET kilnrt::c)
  return()
endif()
get_filename_component(kilnrt_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(kilnrt::c SHARED IMPORTED)
set_target_properties(kilnrt::c PROPERTIES IMPORTED_LOCATION "${kilnrt_prefix}/lib/libkilnrt.so"
                                           INTERFACE_INCLUDE_DIRECTORIES "${kilnrt_prefix}/include")

add_library(kilnrt::kilnrt INTERFACE IMPORTED)
set_target_properties(kilnrt::kilnrt PROPERTIES INTERFACE_LINK_LIBRARIES kilnrt::c
                                                INTERFACE_COMPILE_FEATURES cxx_std_20)
unset(kilnrt_prefix)
