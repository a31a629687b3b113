// Sorts the rows of a span into the blocks that hold them, in linear time. See fetch/division.py.
#pragma once

#include <pybind11/pybind11.h>

void define_division(pybind11::module_& module);
