set(NIBBLEMM_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them: address,undefined or thread")
option(NIBBLEMM_FUZZ "Build the fuzzers; needs clang" OFF)

if(NIBBLEMM_SANITIZE)
  set(CMAKE_C_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
  add_compile_definitions(NMM_SANITIZED)
  add_compile_options(-fsanitize=${NIBBLEMM_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NIBBLEMM_SANITIZE})
  # Its runtime misleads TSan. The tests bring threads of their own.
  set(CMAKE_DISABLE_FIND_PACKAGE_OpenMP ON)
endif()
