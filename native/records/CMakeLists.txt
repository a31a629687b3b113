pybind11_add_module(_records module.cpp crc32c.cpp example.cpp)
install(TARGETS _records DESTINATION stoker)
