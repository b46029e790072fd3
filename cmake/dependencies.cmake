# oneDNN and the CUDA headers come from pip's packages, the rest from the system's.
find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(OpenMP REQUIRED COMPONENTS CXX)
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

find_pip_file(onednn_library onednn-cpu-gomp libdnnl.so.3)
add_library(onednn SHARED IMPORTED)
set_target_properties(onednn PROPERTIES IMPORTED_LOCATION ${onednn_library})
include_pip_header(onednn onednn-devel-cpu-gomp dnnl.hpp)

# Headers alone: the libraries are loaded at run time.
add_library(cuda_headers INTERFACE IMPORTED)
include_pip_header(cuda_headers nvidia-cuda-runtime cuda.h)
include_pip_header(cuda_headers nvidia-cudnn-cu13 cudnn.h)
