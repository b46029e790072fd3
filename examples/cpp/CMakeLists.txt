cmake_minimum_required(VERSION 3.22)
project(examples LANGUAGES CXX)

find_package(kilnrt REQUIRED)
foreach(example build_network custom_operator)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE kilnrt::kilnrt)
endforeach()
