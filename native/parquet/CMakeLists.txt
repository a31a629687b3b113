# Values are copied as they are stored, which is little-endian.
if(CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  return()
endif()
pybind11_add_module(_parquet module.cpp chunk.cpp snappy.cpp)
install(TARGETS _parquet DESTINATION stoker)
