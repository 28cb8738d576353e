# A measurement holds only for the kernels that it timed, so the CPU's sources get a digest too.
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cpu/*.[ch])
set(cpu_digest ${CMAKE_CURRENT_BINARY_DIR}/cpu_digest.c)
add_custom_command(
  OUTPUT ${cpu_digest}
  COMMAND ${CMAKE_COMMAND} "-DFILES=${cpu_kernel_sources}" -DOUTPUT=${cpu_digest}
          -P ${CMAKE_CURRENT_LIST_DIR}/digest.cmake
  DEPENDS ${cpu_kernel_sources} ${CMAKE_CURRENT_LIST_DIR}/digest.cmake
  VERBATIM)

file(GLOB tune_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(nibblemm_objects PRIVATE ${tune_sources} ${cpu_digest})
