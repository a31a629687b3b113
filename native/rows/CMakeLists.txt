pybind11_add_module(_rows gather.cpp divide.cpp)
install(TARGETS _rows DESTINATION stoker)
