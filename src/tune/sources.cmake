function(generate_source name script files)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name})
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DOUTPUT=${output} -P ${script}
    DEPENDS ${files} ${script}
    VERBATIM)
  target_sources(nibblemm_objects PRIVATE ${output})
endfunction()

file(GLOB tree_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/trees/*.tree)
generate_source(shipped_trees.c ${CMAKE_CURRENT_LIST_DIR}/embed.cmake "${tree_files}")

# A measurement holds only for the kernels that it timed, so the CPU's sources get a digest too.
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cpu/*.[ch]
     ${PROJECT_SOURCE_DIR}/src/portable/*.h)
generate_source(cpu_digest.c ${CMAKE_CURRENT_LIST_DIR}/digest.cmake "${cpu_kernel_sources}")

file(GLOB tune_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(nibblemm_objects PRIVATE ${tune_sources})
