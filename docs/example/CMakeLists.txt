cmake_minimum_required(VERSION 3.22)
project(linear LANGUAGES C)

find_package(kmint REQUIRED)

# kmint needs no part of the CUDA toolkit here; the example itself allocates through the CUDA runtime.
find_path(CUDART_INCLUDE cuda_runtime_api.h PATHS /usr/local/cuda/include REQUIRED)
find_library(CUDART NAMES cudart libcudart.so.13 libcudart.so.12 PATHS /usr/local/cuda/lib64 REQUIRED)
include_directories(SYSTEM ${CUDART_INCLUDE})

add_executable(linear linear.c)
target_link_libraries(linear PRIVATE kmint::kmint ${CUDART})

add_executable(linear_static linear.c)
target_link_libraries(linear_static PRIVATE kmint::static ${CUDART})
