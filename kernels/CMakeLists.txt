cmake_minimum_required(VERSION 3.20)
project(portakern_kernels LANGUAGES NONE)

# A missing compiler leaves the portable forms. Any other failure fails the install.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so portakern will have no native CPU kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The native CPU kernels need GCC or Clang, so portakern will have none.")
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib, jaxlib.version as v; print(v.__version__, jaxlib.__path__[0], sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_version)
list(GET jaxlib 1 jaxlib_folder)

option(PORTAKERN_WERROR "Treat warnings as errors" OFF)
file(GLOB sources CONFIGURE_DEPENDS cpu/*.cc)
file(GLOB handlers CONFIGURE_DEPENDS cpu/handlers_*.cc)
list(REMOVE_ITEM sources ${handlers})

function(configure_target target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON PREFIX "" SUFFIX ".so")
  target_include_directories(${target} SYSTEM PRIVATE "${jaxlib_folder}/include")
  target_compile_definitions(${target} PRIVATE PORTAKERN_JAXLIB_VERSION="${jaxlib_version}")
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno
    ${ARGN} $<$<BOOL:${PORTAKERN_WERROR}>:-Werror>)
endfunction()

# One library for each instruction set. In a single one, the linker could give baseline code an
# inline function that was compiled for AVX-512.
function(add_kernels isa)
  # XLA's header is slow to compile, and the handlers do little: build them as one, and lightly.
  add_library(handlers_${isa} OBJECT ${handlers})
  set_target_properties(handlers_${isa} PROPERTIES UNITY_BUILD ON POSITION_INDEPENDENT_CODE ON)
  target_compile_options(handlers_${isa} PRIVATE -O1)
  add_library(portakern_${isa} MODULE ${sources} $<TARGET_OBJECTS:handlers_${isa}>)
  configure_target(handlers_${isa} ${ARGN})
  configure_target(portakern_${isa} ${ARGN})
  install(TARGETS portakern_${isa} LIBRARY DESTINATION portakern/_backends/cpu)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

# NVRTC compiles the CUDA kernels on first use, so their sources are installed as they are.
set(cuda_folder portakern/_backends/cuda/nvrtc)
install(DIRECTORY cuda/ DESTINATION ${cuda_folder}/sources FILES_MATCHING PATTERN "*.cu*")
add_library(portakern_launcher MODULE cuda/launcher.cc)
configure_target(portakern_launcher -O1)
target_link_libraries(portakern_launcher PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS portakern_launcher LIBRARY DESTINATION ${cuda_folder})
