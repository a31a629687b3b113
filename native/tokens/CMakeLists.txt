pybind11_add_module(_tokens module.cpp best_fit.cpp)
install(TARGETS _tokens DESTINATION stoker)
