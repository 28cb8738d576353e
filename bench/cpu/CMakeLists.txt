# Times the CPU back end beside ggml and OpenBLAS. Point CMAKE_PREFIX_PATH at an installed ggml.
cmake_minimum_required(VERSION 3.18)
project(nibblemm_cpu_bench LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_subdirectory(../.. nibblemm EXCLUDE_FROM_ALL)
find_package(ggml REQUIRED)
find_package(OpenBLAS REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)

add_executable(versus main.c busy.c with_ggml.c with_nibblemm.c with_openblas.c read_memory.c)
target_compile_options(versus PRIVATE -Wall -Wextra -march=native)
target_include_directories(versus SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
target_link_libraries(versus PRIVATE nibblemm::nibblemm ggml::ggml ${OpenBLAS_LIBRARIES}
                      OpenMP::OpenMP_C m)
