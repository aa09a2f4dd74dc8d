# Compiles a model under a policy, and fails the build if it outgrows its budget.
cmake_minimum_required(VERSION 3.20)
project(model NONE)

set(MODEL "" CACHE FILEPATH "An MLIR, ONNX or TFLite file")
set(POLICY "${CMAKE_CURRENT_SOURCE_DIR}/../policy.toml" CACHE FILEPATH "A policy file")
set(MAX_CONSTANTS 1.5MB CACHE STRING "The budget")
set(TARGET_CPU host CACHE STRING "LLVM's name for the CPU")

find_program(HOISTCHECK hoistcheck REQUIRED)
find_program(HOISTCHECK_COMPILE hoistcheck-compile REQUIRED)

add_custom_command(
  OUTPUT model.vmfb
  COMMAND "${HOISTCHECK_COMPILE}" "${MODEL}" "--policy=${POLICY}" -o model.vmfb
          --iree-hal-target-device=local
          --iree-hal-local-target-device-backends=llvm-cpu
          "--iree-llvmcpu-target-cpu=${TARGET_CPU}"
  DEPENDS "${MODEL}" "${POLICY}"
  VERBATIM)

add_custom_target(model ALL
  COMMAND "${HOISTCHECK}" check model.vmfb "--max-constants=${MAX_CONSTANTS}"
  DEPENDS model.vmfb
  VERBATIM)
