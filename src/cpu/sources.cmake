file(GLOB cpu_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(nibblemm_objects PRIVATE ${cpu_sources})

# Each instruction set's file is the same kernels over its own vector layer. They are templates
# that only the optimizer expands, so every build type but a sanitized one optimizes them.
function(nibblemm_instruction_set name)
  set(source ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/isa/${name}.c)
  target_sources(nibblemm_objects PRIVATE ${source})
  if(NOT NIBBLEMM_SANITIZE)
    set(optimize -O3)
  endif()
  set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${optimize} ${ARGN})
endfunction()

# These two serve only CPUs with none of the sets below, and strided codes. At -O3 they would take
# almost half of the whole build.
if(NOT NIBBLEMM_SANITIZE)
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/portable_items.c PROPERTY COMPILE_OPTIONS -O1)
  set(generic_optimize -O2)
endif()
nibblemm_instruction_set(generic ${generic_optimize})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  nibblemm_instruction_set(avx2 -mavx2 -mfma -mf16c)
  nibblemm_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
                           -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  nibblemm_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
