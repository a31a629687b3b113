find_package(Threads REQUIRED)
pybind11_add_module(_files module.cpp reads.cpp)
target_link_libraries(_files PRIVATE Threads::Threads)
install(TARGETS _files DESTINATION stoker)
