pybind11_add_module(_rows gather.cpp)
install(TARGETS _rows DESTINATION stoker)
