find_library(CMOCKA_LIBRARY cmocka)
if(NOT CMOCKA_LIBRARY)
  message(STATUS "cmocka was not found, so the C tests are not built")
  return()
endif()

add_library(test_harness STATIC harness.c)
target_link_libraries(test_harness PUBLIC nibblemm_tools ${CMOCKA_LIBRARY})
target_compile_definitions(test_harness PUBLIC
                           NIBBLEMM_COMMAND="$<TARGET_FILE:nibblemm_command>")

# These run once on each back end.
set(device_tests test_allocations test_configs test_hard_inputs test_invariance test_large test_plans
                 test_processes test_properties test_ranges test_refused_products
                 test_refused_weights test_moe test_residual test_rounding test_threads test_tuning
                 test_files)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_harness)
  add_test(NAME ${name} COMMAND ${name})
  if(name IN_LIST device_tests)
    add_test(NAME ${name}_gpu COMMAND ${name} cuda)
  endif()
endforeach()
set_tests_properties(test_large test_large_gpu PROPERTIES LABELS large RUN_SERIAL ON)
add_dependencies(test_command nibblemm_command stand_in)
target_compile_definitions(test_command PRIVATE STAND_IN="$<TARGET_FILE:stand_in>"
                           CONTRACT="${PROJECT_SOURCE_DIR}/src/cuda/kernels/contract.cuh")
add_dependencies(test_tuner_commands nibblemm_command)
target_compile_definitions(test_tuner_commands PRIVATE C_COMPILER="${CMAKE_C_COMPILER}")

add_dependencies(test_stored_files nibblemm_command)
target_compile_definitions(test_stored_files PRIVATE
                           FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_options(test_drafts PRIVATE LINKER:--wrap=open)

add_subdirectory(stand_in)
foreach(name test_allocations test_bundle test_cuda_driver test_cuda_setups)
  target_link_libraries(${name} PRIVATE stand_in)
endforeach()

foreach(allocator malloc calloc realloc strdup posix_memalign asprintf)
  target_link_options(test_allocations PRIVATE LINKER:--wrap=${allocator})
endforeach()
foreach(name test_allocations test_files)
  target_compile_definitions(${name} PRIVATE SEEDS="${PROJECT_SOURCE_DIR}/tests/fuzz/seeds"
                             RELEASED="${PROJECT_SOURCE_DIR}/tests/python/fixtures")
endforeach()

# It links the library by its file, so that the present header stays out of reach.
add_executable(old_program old_program.c)
target_include_directories(old_program SYSTEM PRIVATE fixtures/0.1.0)
target_link_libraries(old_program PRIVATE $<TARGET_FILE:nibblemm>)
add_dependencies(old_program nibblemm)
set_target_properties(old_program PROPERTIES BUILD_RPATH $<TARGET_FILE_DIR:nibblemm>)
add_test(NAME test_old_program COMMAND old_program)

add_test(NAME test_interface COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/test_interface.sh)
add_test(NAME test_install COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/test_install.sh
                                   ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_COMMAND})

get_directory_property(all_tests TESTS)
# Their time goes to NVRTC, the real driver or another build, which a sanitizer cannot see into.
set(outside ${all_tests})
list(FILTER outside INCLUDE REGEX "_gpu$|test_cuda_(compile|streams)|test_install|test_interface")
list(REMOVE_ITEM outside test_allocations_gpu test_large_gpu)
set_tests_properties(${outside} PROPERTIES LABELS uninstrumented)
set_tests_properties(${all_tests} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1500
                     ENVIRONMENT NIBBLEMM_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)

find_path(CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADERS)
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE ${CUDA_HEADERS})
endif()
