# Firmware for qemu's mps2-an386, a Cortex-M4 board, that runs one model:
#
#   cmake -S examples/deploy/firmware -B build -DMODEL=$PWD/model.tflite && cmake --build build
cmake_minimum_required(VERSION 3.18)

# A board's SDK has a toolchain file for these.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_C_FLAGS_INIT "-mcpu=cortex-m4 -mfloat-abi=hard -Os")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

project(firmware C)

include(../qnn.cmake)
qnn_add_model(model "${MODEL}" --triple thumbv7em-none-eabihf)

add_executable(firmware main.c ../cortex_m_start.c)
target_link_libraries(firmware PRIVATE model)
target_link_options(firmware PRIVATE --specs=rdimon.specs -Wl,--section-start=.vectors=0)
