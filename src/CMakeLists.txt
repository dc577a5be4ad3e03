file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  base/*.c backend/*.c store/*.c jit/*.c ops/*.c manifest/*.c runtime/*.c)

file(GLOB_RECURSE templates CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/templates/*)
add_custom_command(
  OUTPUT templates.c
  COMMAND ${CMAKE_COMMAND} -DTEMPLATES=${PROJECT_SOURCE_DIR}/templates -DOUTPUT=templates.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/jit/embed.cmake
  DEPENDS jit/embed.cmake ${templates}
  COMMENT "Embedding templates")
set_source_files_properties(runtime/arguments.c runtime/context.c
  PROPERTIES COMPILE_DEFINITIONS KM_VERSION="${PROJECT_VERSION}")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cache/schema.sql)
file(READ ${PROJECT_SOURCE_DIR}/cache/schema.sql schema_bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," schema_bytes ${schema_bytes})
configure_file(store/schema.c.in schema.c @ONLY)

add_library(kmint_objects OBJECT ${sources} schema.c templates.c)
target_include_directories(kmint_objects PUBLIC ${PROJECT_SOURCE_DIR}/include . ${PROJECT_SOURCE_DIR}/templates)
target_link_libraries(kmint_objects PUBLIC PkgConfig::DEPS Threads::Threads ${CMAKE_DL_LIBS} m)

# For the CLI, tests and benchmarks, which use the internal headers.
add_library(kmint_internal STATIC)
target_link_libraries(kmint_internal PUBLIC kmint_objects)

# Only the CLI reads models' configs.
file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS model/*.c)
add_library(kmint_model STATIC ${model_sources})
target_link_libraries(kmint_model PUBLIC kmint_internal PRIVATE PkgConfig::CLI_DEPS)

add_library(kmint SHARED)
target_link_libraries(kmint PRIVATE kmint_objects)
target_include_directories(kmint PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(kmint PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# The library registers fork handlers and may run a thread, so dlclose must leave it mapped.
target_link_options(kmint PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/kmint.map,-z,nodelete")
add_library(kmint::kmint ALIAS kmint)

add_subdirectory(cli)
if(NOT SKBUILD)
  include(install.cmake)
endif()
if(KMINT_PYTHON)
  add_subdirectory(python)
endif()
