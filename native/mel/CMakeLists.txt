pybind11_add_module(_mel NO_EXTRAS module.cpp)
# A fused multiply-add rounds once, so it would give other bytes on processors that have it.
target_compile_options(_mel PRIVATE -ffp-contract=off -fno-trapping-math -Wall -Wextra -Wno-psabi)
install(TARGETS _mel DESTINATION stoker)
