cmake_minimum_required(VERSION 3.18)

file(STRINGS include/nibblemm.h version_lines REGEX "define NMM_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . version)
project(nibblemm VERSION ${version} LANGUAGES C)

option(NIBBLEMM_WERROR "Treat warnings as errors" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Exact results need each multiply and add rounded as written.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    -ffp-contract=off -fno-math-errno -fno-trapping-math
                    $<$<BOOL:${NIBBLEMM_WERROR}>:-Werror>)

include(cmake/sanitize.cmake)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS C)

# The whole library with its inner names visible, for the command and the tests.
file(GLOB library_sources CONFIGURE_DEPENDS src/base/*.c src/format/*.c src/core/*.c src/weights/*.c
     src/file/*.c src/plan/*.c)
add_library(nibblemm_objects OBJECT ${library_sources})
target_include_directories(nibblemm_objects PUBLIC include src)
target_compile_definitions(nibblemm_objects PUBLIC _GNU_SOURCE)
target_link_libraries(nibblemm_objects PUBLIC m Threads::Threads ${CMAKE_DL_LIBS}
                      $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
include(src/cpu/sources.cmake)
include(src/cuda/sources.cmake)
include(src/tune/sources.cmake)

add_library(nibblemm SHARED)
add_library(nibblemm::nibblemm ALIAS nibblemm)
target_link_libraries(nibblemm PRIVATE nibblemm_objects)
target_include_directories(nibblemm PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(nibblemm PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# The reference and the tester, and then the command. The tests link both.
file(GLOB tool_sources CONFIGURE_DEPENDS src/support/*.c src/shapes/*.c src/verify/*.c src/fit/*.c
     src/cli/*.c)
list(FILTER tool_sources EXCLUDE REGEX "/main\\.c$")
add_library(nibblemm_tools STATIC ${tool_sources})
target_link_libraries(nibblemm_tools PUBLIC nibblemm_objects)

add_executable(nibblemm_command src/cli/main.c)
target_link_libraries(nibblemm_command PRIVATE nibblemm_tools)
set_target_properties(nibblemm_command PROPERTIES OUTPUT_NAME nibblemm)

include(python/sources.cmake)
if(SKBUILD OR NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()
endif()

foreach(name linear layer)
  add_executable(example_${name} examples/${name}.c)
  target_link_libraries(example_${name} PRIVATE nibblemm::nibblemm m)
endforeach()
include(cmake/install.cmake)
enable_testing()
add_subdirectory(tests/c)
if(NIBBLEMM_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
