# Device code travels inside the library as text, for NVRTC to compile at first use.
file(GLOB device_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/kernels/*
     ${PROJECT_SOURCE_DIR}/src/portable/*)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.c)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DFILES=${device_sources}"
          -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${device_sources} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  VERBATIM)

file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(nibblemm_objects PRIVATE ${cuda_sources} ${embedded})
