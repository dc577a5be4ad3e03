find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/python/kmint)
add_library(kmint_python MODULE ahead.c call.c context.c module.c ops.c replay.c tensors.c)
target_compile_definitions(kmint_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(kmint_python PRIVATE kmint_internal Python::Module)
# Only the module's entry point is exported, so another libkmint or SQLite in the process cannot clash.
target_link_options(kmint_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(kmint_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so
                                              LIBRARY_OUTPUT_DIRECTORY ${package})

if(NOT SKBUILD)
  # PYTHONPATH=<build>/python imports the checkout's sources with this build's extension.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kmint
    kmint/*.py kmint/*.pyi kmint/py.typed)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kmint/${source} ${package}/${source} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/kmint_plugins ${package}_plugins SYMBOLIC)
  return()
endif()

install(TARGETS kmint_python DESTINATION kmint COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS kmint_cli DESTINATION kmint_program COMPONENT wheel EXCLUDE_FROM_ALL)
