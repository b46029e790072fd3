# The CUDA headers come from pip's packages, the rest from the system's.
function(stop_for missing)
  message(FATAL_ERROR "KilnRT cannot be built without ${missing}. On Debian or Ubuntu, run:\n"
          "  sudo apt-get install g++ nlohmann-json3-dev libzip-dev libcli11-dev libxxhash-dev libsleef-dev libprotozero-dev")
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next run looks again
  stop_for("a C++ compiler")
endif()
enable_language(CXX)

foreach(header nlohmann/json.hpp zip.h CLI/CLI.hpp xxhash.h sleef.h protozero/pbf_writer.hpp)
  string(MAKE_C_IDENTIFIER ${header} name)
  find_path(${name}_folder ${header})
  if(NOT ${name}_folder)
    stop_for(${header})
  endif()
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED)

# Sets `variable` to the path of a file that a pip package installed.
function(find_pip_file variable package name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.metadata as m; print(next(f for f in m.files('${package}') if f.match('${name}')).locate().resolve())"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${path} PARENT_SCOPE)
endfunction()

function(include_pip_header target package name)
  find_pip_file(header ${package} include/${name})
  cmake_path(GET header PARENT_PATH folder)
  target_include_directories(${target} SYSTEM INTERFACE ${folder})
endfunction()

# Headers alone: the libraries are loaded at run time.
add_library(cuda_headers INTERFACE IMPORTED)
include_pip_header(cuda_headers nvidia-cuda-runtime cuda.h)
include_pip_header(cuda_headers nvidia-cudnn-cu13 cudnn.h)
