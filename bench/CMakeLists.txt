# Each .c file here is a program, bench_<name>. Those that include a header from support/ drive CUDA themselves,
# so they are built only where there is a CUDA toolkit.
find_package(CUDAToolkit)
if(CUDAToolkit_FOUND)
  file(GLOB support CONFIGURE_DEPENDS support/*.c)
  add_library(bench_support STATIC ${support})
  target_link_libraries(bench_support PUBLIC kmint_internal CUDA::cuda_driver)
  target_include_directories(bench_support PUBLIC .)

  add_executable(bench_sweep tuning/sweep.c tuning/operands.c)
  target_link_libraries(bench_sweep PRIVATE bench_support)
endif()

# For tuning/fit.py.
add_library(bench_price MODULE tuning/price.c)
target_link_libraries(bench_price PRIVATE kmint_internal)

file(GLOB programs CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS programs)
  get_filename_component(name ${source} NAME_WE)
  file(STRINGS ${source} needs_toolkit REGEX "#include \"support/")
  if(needs_toolkit AND NOT CUDAToolkit_FOUND)
    message(STATUS "bench_${name} is left out: it needs the CUDA toolkit")
    continue()
  endif()
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE $<IF:$<BOOL:${needs_toolkit}>,bench_support,kmint_internal>)
endforeach()
