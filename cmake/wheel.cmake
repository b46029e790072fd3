# The wheel holds the library and what it links in kilnrt/lib, and the native program as a script.

# A wheel cannot hold links. So the library has the name that linkers ask for, and its SONAME belongs to an
# empty library that sends the loader there.
set_target_properties(kilnrt PROPERTIES INSTALL_RPATH $ORIGIN NO_SONAME ON)
set_property(TARGET kilnrt PROPERTY SOVERSION)
target_link_options(kilnrt PRIVATE LINKER:-soname,libkilnrt.so.${abi_version})
file(CONFIGURE OUTPUT generated/forwarder.cpp CONTENT "")
add_library(kilnrt_forwarder MODULE ${PROJECT_BINARY_DIR}/generated/forwarder.cpp)
set_target_properties(kilnrt_forwarder PROPERTIES OUTPUT_NAME kilnrt SUFFIX .so.${abi_version} INSTALL_RPATH $ORIGIN)
target_link_options(kilnrt_forwarder PRIVATE LINKER:--filter=libkilnrt.so)
install(TARGETS kilnrt kilnrt_forwarder LIBRARY DESTINATION kilnrt/lib COMPONENT wheel)

# The program lands in bin/, and cannot know which Python's packages lie beside it.
set(library_folders $ORIGIN/../kilnrt/lib)
foreach(minor RANGE 10 24)
  foreach(packages site-packages dist-packages)
    list(APPEND library_folders $ORIGIN/../lib/python3.${minor}/${packages}/kilnrt/lib)
  endforeach()
endforeach()
# For auditwheel. It leads through a folder that only the unpacked wheel has.
list(APPEND library_folders $ORIGIN/../scripts/../../kilnrt/lib)
set_target_properties(kilnrt_cli PROPERTIES INSTALL_RPATH "${library_folders}")
install(TARGETS kilnrt_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)

set(KILNRT_LICENSES "" CACHE PATH "The dependencies' licences, for a wheel whose libraries auditwheel will add")
if(KILNRT_LICENSES)
  install(DIRECTORY ${KILNRT_LICENSES}/ DESTINATION kilnrt/lib/licenses COMPONENT wheel)
  return()
endif()

# Each under the one name that the loader asks for.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:kilnrt> RESOLVED_DEPENDENCIES_VAR bundled
       PRE_INCLUDE_REGEXES "^lib(sleef|zip)[.]" PRE_EXCLUDE_REGEXES .)
  foreach(library ${bundled})
    get_filename_component(name ${library} NAME)
    file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/kilnrt/lib/${name})
  endforeach()
]] COMPONENT wheel)

foreach(package libcli11-dev libprotozero-dev libsleef-dev libxxhash-dev libzip-dev nlohmann-json3-dev)
  file(REAL_PATH /usr/share/doc/${package}/copyright copyright)
  install(FILES ${copyright} DESTINATION kilnrt/lib/licenses RENAME ${package}.txt COMPONENT wheel OPTIONAL)
endforeach()
