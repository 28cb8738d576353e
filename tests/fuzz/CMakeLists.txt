# Only the folders that hold parsers report coverage, so the kernels keep their speed.
foreach(folder base format file tune support shapes fit)
  file(GLOB parsers ${PROJECT_SOURCE_DIR}/src/${folder}/*.c)
  set_property(SOURCE ${parsers} DIRECTORY ${PROJECT_SOURCE_DIR} APPEND
               PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endforeach()

set(NIBBLEMM_FUZZ_SECONDS 4 CACHE STRING "How long each fuzzer runs")
file(GLOB fuzzers RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${fuzzers})
  string(REGEX REPLACE "fuzz_(.*)\\.c" "\\1" name ${source})
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE nibblemm_tools stand_in)
  target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/corpus/${name})
  add_test(NAME fuzz_${name}
           COMMAND fuzz_${name} -seed=1 -max_total_time=${NIBBLEMM_FUZZ_SECONDS} -timeout=20
                   -verbosity=0 corpus/${name} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
endforeach()
