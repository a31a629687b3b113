option(STOKER_JPEG "Decode JPEG with libjpeg-turbo where its headers are found" ON)
option(STOKER_PNG "Decode PNG with zlib where its headers are found" ON)

pybind11_add_module(_image NO_EXTRAS
  module.cpp program.cpp geometry.cpp taps.cpp resample.cpp canvas.cpp effect_loops.cpp
  loops.cpp loops_avx2.cpp loops_avx512.cpp loops_neon.cpp
  jpeg_header.cpp jpeg.cpp huffman.cpp scan_index.cpp png.cpp)
if(NOT MSVC)
  # A fused multiply-add rounds once, so it would give other bytes on processors that have it.
  target_compile_options(_image PRIVATE -ffp-contract=off -Wall -Wextra)
  # The compiler vectorises a choice between floats only if it need not keep their exception flags.
  set_source_files_properties(effect_loops.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
endif()

if(STOKER_JPEG)
  if(APPLE)
    list(APPEND CMAKE_PREFIX_PATH /opt/homebrew/opt/jpeg-turbo /usr/local/opt/jpeg-turbo)
  endif()
  list(APPEND CMAKE_PREFIX_PATH /opt/libjpeg-turbo)
  find_package(JPEG)
endif()
if(STOKER_JPEG AND JPEG_FOUND)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_INCLUDES ${JPEG_INCLUDE_DIRS})
  set(CMAKE_REQUIRED_LIBRARIES ${JPEG_LIBRARIES})
  # Before 2.0, skipping rows can loop for ever on a progressive file.
  check_cxx_source_compiles([[
    #include <cstdio>
    #include <jpeglib.h>
    static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2000000, "");
    int main() { return jpeg_skip_scanlines(nullptr, 0); }
  ]] JPEG_IS_TURBO)
endif()
if(STOKER_JPEG AND JPEG_IS_TURBO)
  target_compile_definitions(_image PRIVATE STOKER_JPEG)
  target_link_libraries(_image PRIVATE JPEG::JPEG)
else()
  message(WARNING "No headers of libjpeg-turbo 2.0 or later: Stoker will decode JPEG in Pillow, which is slower.")
endif()

if(STOKER_PNG)
  find_package(ZLIB)
endif()
if(STOKER_PNG AND ZLIB_FOUND)
  target_compile_definitions(_image PRIVATE STOKER_PNG)
  target_link_libraries(_image PRIVATE ZLIB::ZLIB)
endif()

set_target_properties(_image PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _image DESTINATION stoker)
