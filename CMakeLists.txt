cmake_minimum_required(VERSION 3.18...3.31)
project(stoker LANGUAGES NONE)

# Every native module has a slower Python counterpart, so a machine without a compiler still installs.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: Stoker is installed without its native kernels.")
  return()
endif()
enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: Stoker is installed without its native kernels.")
  return()
endif()
find_package(pybind11 CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# One extension module a folder.
file(GLOB modules CONFIGURE_DEPENDS native/*/CMakeLists.txt)
foreach(module ${modules})
  get_filename_component(folder ${module} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
