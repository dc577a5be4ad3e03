# The machine switches stacks behind the sanitizers' back, and does most of the arithmetic.
add_library(emulated_machine OBJECT fibers.c instructions.c)
target_compile_options(emulated_machine PRIVATE -O2 -fno-sanitize=all)
target_link_libraries(emulated_machine PRIVATE test_settings)
set_target_properties(emulated_machine PROPERTIES C_VISIBILITY_PRESET default)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(fibers|instructions)\\.c$")
add_executable(test_emulator ${sources})
target_link_libraries(test_emulator PRIVATE emulated_machine test_support)
set_target_properties(test_emulator PROPERTIES ENABLE_EXPORTS ON)

# Kernels are compiled while the tests run, and must share the program's sanitizer runtime.
set(kernel_compiler "${CMAKE_C_COMPILER} -x c++")
if(KMINT_SANITIZE MATCHES address)
  string(APPEND kernel_compiler " -fsanitize=address")
endif()
target_compile_definitions(test_emulator PRIVATE KM_KERNEL_COMPILER="${kernel_compiler}")
