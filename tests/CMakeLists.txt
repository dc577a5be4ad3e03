pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion>=2.4)

# Stands in for the NVIDIA driver. It has a folder of its own, for LD_LIBRARY_PATH.
set(fake_folder ${CMAKE_CURRENT_BINARY_DIR}/fake_cuda)
add_library(fake_cuda SHARED support/fake_cuda/driver.c)
target_include_directories(fake_cuda PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(fake_cuda PUBLIC KM_FAKE_CUDA_DIR="${fake_folder}")
set_target_properties(fake_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_folder} C_VISIBILITY_PRESET default)

add_library(fake_hip SHARED support/fake_hip/runtime.c)
target_include_directories(fake_hip PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(fake_hip PROPERTIES
  OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake_hip
  C_VISIBILITY_PRESET default)

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE .)
target_compile_definitions(test_settings INTERFACE
  KM_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KM_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
  KM_FAKE_CUDA_DIR="${fake_folder}" KM_FAKE_HIP="$<TARGET_FILE:fake_hip>")
target_link_libraries(test_settings INTERFACE kmint_model)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS support/*.c)
list(FILTER sources EXCLUDE REGEX "/support/fake_[a-z]+/")
add_library(test_support OBJECT ${sources})
target_link_libraries(test_support PUBLIC test_settings PkgConfig::CRITERION)

# Each folder, with its subfolders, is one Criterion program, test_<folder>.
foreach(folder unit compile cli gpu)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE test_support)

  # KM_EMBED's files are found by the assembler, and are not in the compiler's list of dependencies.
  file(GLOB_RECURSE embedded CONFIGURE_DEPENDS ${folder}/*.cu ${folder}/*.cuh)
  set_source_files_properties(${sources} PROPERTIES OBJECT_DEPENDS "${embedded}")
endforeach()

add_dependencies(test_unit fake_cuda fake_hip kmint_cli)
add_dependencies(test_cli fake_cuda kmint_cli)

file(GLOB promises CONFIGURE_DEPENDS promises/*.c)
foreach(source IN LISTS promises)
  cmake_path(GET source STEM name)
  add_executable(promise_${name} ${source})
  target_link_libraries(promise_${name} PRIVATE test_settings)
  add_dependencies(promise_${name} fake_cuda)
endforeach()

add_subdirectory(emulator)
