cmake_minimum_required(VERSION 3.22)
project(serve LANGUAGES C)

find_package(kilnrt REQUIRED)
add_executable(serve serve.c)
target_link_libraries(serve PRIVATE kilnrt::c)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE kilnrt::c)
