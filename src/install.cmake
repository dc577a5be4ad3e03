# The installed C package: the program, the header, both libraries, and files for find_package and pkg-config.
include(CMakePackageConfigHelpers)

# One object with only the public symbols left global, so that no internal name can clash with a program's.
add_custom_command(
  OUTPUT kmint.o
  COMMAND ${CMAKE_LINKER} -r $<TARGET_OBJECTS:kmint_objects> -o kmint.o
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=kmint_* kmint.o
  DEPENDS kmint_objects $<TARGET_OBJECTS:kmint_objects>
  COMMAND_EXPAND_LISTS VERBATIM)
set(private_flags ${DEPS_LDFLAGS} -lpthread -ldl -lm)
add_library(kmint_static STATIC kmint.o)
set_target_properties(kmint_static PROPERTIES OUTPUT_NAME kmint EXPORT_NAME static LINKER_LANGUAGE C)
target_link_libraries(kmint_static INTERFACE ${private_flags})

install(FILES ${PROJECT_SOURCE_DIR}/include/kmint.h TYPE INCLUDE)
install(TARGETS kmint_cli)
install(TARGETS kmint kmint_static EXPORT kmintConfig INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kmint)
write_basic_package_version_file(kmintConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT kmintConfig NAMESPACE kmint:: DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kmintConfigVersion.cmake DESTINATION ${package_folder})

# Paths are relative to the file itself, so that the install can move.
file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
list(JOIN private_flags " " private_flags)
configure_file(kmint.pc.in kmint.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kmint.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
