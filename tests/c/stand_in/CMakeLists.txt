# A test that links this finds it when the library opens libcuda.so.1, even beside a real driver.
add_library(stand_in SHARED contexts.c kernels.c memory.c unsupported.c)
target_include_directories(stand_in PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(stand_in PRIVATE _GNU_SOURCE
                           INTERFACE STAND_IN_PATH="$<TARGET_FILE:stand_in>")
target_sources(stand_in INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/adopt.c)
target_link_libraries(stand_in PRIVATE Threads::Threads)
# Unlike RUNPATH, RPATH comes before LD_LIBRARY_PATH.
target_link_options(stand_in INTERFACE LINKER:--disable-new-dtags)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
