# Builds the shipped kernels for the CPU. Include cmake/sources.cmake first.

# Adds the scheduler to a target, and lets the target include emulator.h and simulation.h.
function(pc_add_scheduler target)
  set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  if(NOT TARGET pc_scheduler)
    set(sources
      emulator.cpp simulation.cpp scheduler/bulk_copies.cpp scheduler/fiber.cpp
      scheduler/gpu_thread.cpp scheduler/multicast.cpp scheduler/report.cpp scheduler/scheduler.cpp
      scheduler/shuffle.cpp)
    list(TRANSFORM sources PREPEND "${here}/")
    add_library(pc_scheduler OBJECT ${sources})
    target_include_directories(pc_scheduler PUBLIC "${here}")
    # Fibers leave their stacks behind the back of any sanitizer or shadow stack.
    target_compile_options(pc_scheduler PRIVATE -O2 -fno-sanitize=all -fcf-protection=none)
  endif()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:pc_scheduler>)
  target_include_directories(${target} PRIVATE "${here}")
endfunction()

# Adds the scheduler and the kernels of cuda/kernel_args.h to a target.
#
#   WARP n           threads in a warp; 32 unless given
#   SOURCES ...      kernel sources; PC_KERNEL_SOURCES unless given
#   OPTIONS ...      further compiler flags for the kernels
function(pc_add_emulated_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" WARP "SOURCES;OPTIONS")
  set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  if(NOT arg_WARP)
    set(arg_WARP 32)
  endif()
  if(NOT arg_SOURCES)
    set(arg_SOURCES ${PC_KERNEL_SOURCES})
  endif()
  set(kernels ${target}_kernels)
  set_source_files_properties(${arg_SOURCES} PROPERTIES LANGUAGE CXX)
  add_library(${kernels} OBJECT ${arg_SOURCES})
  target_include_directories(${kernels} BEFORE PRIVATE "${here}/shadow" "${here}")
  target_compile_definitions(${kernels} PRIVATE PC_EMULATED_WARP=${arg_WARP})
  target_compile_options(${kernels} PRIVATE -Og -fno-strict-aliasing ${arg_OPTIONS})
  if(arg_WARP EQUAL 32)
    # Lanes beyond the last rank exist only in a whole warp, and must index no array.
    target_compile_options(${kernels} PRIVATE -fsanitize=bounds -fsanitize-undefined-trap-on-error)
  endif()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${kernels}>)
  pc_add_scheduler(${target})
endfunction()
