# The headers and the CMake package. The wheel has them inside the Python package.
if(SKBUILD)
  set(root kilnrt)
  set(component wheel)
else()
  set(root .)
  set(component kilnrt)
  set_target_properties(kilnrt_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  install(TARGETS kilnrt kilnrt_cli LIBRARY DESTINATION lib COMPONENT kilnrt RUNTIME DESTINATION bin COMPONENT kilnrt)
endif()

install(DIRECTORY src/kilnrt DESTINATION ${root}/include COMPONENT ${component} FILES_MATCHING PATTERN *.h
        REGEX "/src/kilnrt/(cli|cpu|cuda)$" EXCLUDE)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kilnrtConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/kilnrtConfig.cmake ${PROJECT_BINARY_DIR}/kilnrtConfigVersion.cmake
        DESTINATION ${root}/lib/cmake/kilnrt COMPONENT ${component})
