# The library, its header and the command, with a CMake package and a pkg-config file.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nibblemm)

install(TARGETS nibblemm EXPORT nibblemm INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS nibblemm_command)
install(FILES include/nibblemm.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT nibblemm NAMESPACE nibblemm:: FILE nibblemm-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(nibblemm-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nibblemm-config-version.cmake DESTINATION ${package_dir})

# Paths relative to the file itself stay right under `cmake --install --prefix`, and after a move.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/nibblemm.pc.in nibblemm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/nibblemm.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
