file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)

add_executable(kmint_cli ${sources})
set_target_properties(kmint_cli PROPERTIES OUTPUT_NAME kmint)
target_link_libraries(kmint_cli PRIVATE kmint_model)
