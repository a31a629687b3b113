// stoker._image: finds a task's images in Python's objects, then works on them without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>

#include "../without_gil.h"
#include "jpeg.h"
#include "png.h"
#include "program.h"

namespace py = pybind11;
using namespace stoker;

namespace {

using Keys = py::array_t<uint64_t, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

template <class T>
T load_as(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// One image of an array whose own axes begin at `axis`: HW, CHW or HWC.
Image image_in(const py::array& array, int axis, const uint8_t* data, int channels) {
  const py::ssize_t *shape = array.shape() + axis, *steps = array.strides() + axis;
  py::ssize_t rank = array.ndim() - axis;
  if (array.dtype().char_() != 'B' || rank < 2 || rank > 3) return {};
  for (int i = 0; i < rank; ++i)
    if (shape[i] > (1 << 24)) return {};
  Pixels pixels;
  if (rank == 2 && channels != 4)
    pixels = {data, {int(shape[0]), int(shape[1])}, 1, steps[0], steps[1], 1};
  else if (rank == 3 && shape[0] == channels)
    pixels = {data, {int(shape[1]), int(shape[2])}, channels, steps[1], steps[2], steps[0]};
  else if (rank == 3 && shape[2] == channels)
    pixels = {data, {int(shape[0]), int(shape[1])}, channels, steps[0], steps[1], steps[2]};
  if (pixels.size.width == 1) pixels.pixel_step = 1;
  bool interleaved =
      pixels.channel_step == 1 && pixels.pixel_step >= pixels.channels && pixels.pixel_step <= 4;
  return pixels.channels && (pixels.pixel_step == 1 || interleaved) ? Image::of(pixels) : Image{};
}

// A task's images. It keeps their memory alive, and their headers once they are read.
struct Images {
  int channels;
  std::vector<Image> rows;
  std::vector<py::object> owners;

  Bytes hold(py::handle buffer) {
    if (buffer.is_none()) return {};
    py::object view = owners.emplace_back(py::memoryview(py::reinterpret_borrow<py::object>(buffer)));
    Py_buffer* info = PyMemoryView_GET_BUFFER(view.ptr());
    return {static_cast<const uint8_t*>(info->buf), size_t(info->len)};
  }

  // `width` is that of an entry in the second buffer: 4 or 8 for offsets, 16 for views.
  void add_arrow(const py::list& buffers, size_t offset, size_t count, size_t width) {
    std::vector<Bytes> held;
    for (py::handle buffer : buffers) held.push_back(hold(buffer));
    require(held.size() >= 2 && held[1].size >= (offset + count + (width != 16)) * width,
            "short Arrow buffer");
    for (size_t row = offset; row < offset + count; ++row) {
      const uint8_t* entry = held[1].data + row * width;
      uint64_t buffer = 2, begin, end;
      if (width == 16) {
        // A value of up to 12 bytes lies in the view itself, and is too short to be an image.
        uint32_t size = load_as<uint32_t>(entry);
        buffer = size > 12 ? uint64_t(2) + load_as<uint32_t>(entry + 8) : held.size();
        begin = load_as<uint32_t>(entry + 12);
        end = begin + size;
      } else {
        begin = width == 4 ? load_as<uint32_t>(entry) : load_as<uint64_t>(entry);
        end = width == 4 ? load_as<uint32_t>(entry + 4) : load_as<uint64_t>(entry + 8);
      }
      bool valid = !held[0].data || (row / 8 < held[0].size && held[0].data[row / 8] >> row % 8 & 1);
      bool usable = valid && buffer < held.size() && begin < end && end <= held[buffer].size;
      rows.push_back(usable ? Image::of(Bytes{held[buffer].data + begin, size_t(end - begin)}) : Image{});
    }
  }

  void add_array(const py::array& array) {
    require(array.ndim() >= 1, "an array of images has an axis for its rows");
    owners.push_back(array);
    auto* data = static_cast<const uint8_t*>(array.data());
    for (py::ssize_t row = 0; row < array.shape(0); ++row)
      rows.push_back(image_in(array, 1, data + row * array.strides(0), channels));
  }

  void add_objects(const py::list& objects) {
    for (py::handle object : objects) {
      Image image;
      if (PyBytes_Check(object.ptr()) || PyByteArray_Check(object.ptr())) {
        image = Image::of(hold(object));
      } else if (py::isinstance<py::array>(object)) {
        auto array = py::reinterpret_borrow<py::array>(object);
        owners.push_back(array);
        image = image_in(array, 0, static_cast<const uint8_t*>(array.data()), channels);
      }
      rows.push_back(image);
    }
  }
};

Step step_of(const py::dict& fields) {
  Step step{};
  auto take = [&](const char* name, auto& member) {
    if (fields.contains(name)) member = fields[name].cast<std::decay_t<decltype(member)>>();
  };
  auto choose = [&](const char* name, auto& member, std::initializer_list<const char*> choices) {
    if (!fields.contains(name)) return;
    auto found = std::find(choices.begin(), choices.end(), fields[name].cast<std::string>());
    require(found != choices.end(), name);
    member = std::decay_t<decltype(member)>(found - choices.begin());
  };
  choose("kind", step.kind,
         {"Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomHorizontalFlip",
          "RandomVerticalFlip"});
  choose("interpolation", step.filter, {"nearest", "bilinear", "bicubic"});
  choose("padding_mode", step.border, {"constant", "edge", "reflect", "symmetric"});
  take("first_draw", step.first_draw);
  take("height", step.size.height);
  take("width", step.size.width);
  take("short_side", step.short_side);
  take("max_size", step.max_size);
  take("padding", step.padding);
  take("pad_if_needed", step.pad_if_needed);
  take("fill", step.fill);
  take("scale", step.scale);
  take("ratio", step.ratio);
  take("p", step.probability);
  return step;
}

Program make_program(const std::vector<py::dict>& steps, int channels, bool exif, int64_t max_pixels,
                     const std::string& instructions) {
  require(channels >= 1 && channels <= kMostChannels, "an image has 1 to 4 channels");
  Program program{{}, channels, exif, max_pixels, {}, nullptr};
  for (const py::dict& fields : steps) program.steps.push_back(step_of(fields));
  for (const Loops* loops : available_loops())
    if (loops->name == instructions) program.loops = loops;
  require(program.loops, "this processor lacks those instructions");
  return program;
}

const uint64_t* keys_of(const Keys& keys, const Images& images) {
  require(size_t(keys.size()) == images.rows.size(), "every image needs a key");
  return keys.data();
}

// Calls `each(row)` without the GIL, and returns the rows for which it was false.
template <class Each>
std::vector<size_t> declined_by(const Images& images, Each each) {
  std::vector<size_t> declined;
  WithoutGil unlocked;
  for (size_t row = 0; row < images.rows.size(); ++row)
    if (!each(row)) declined.push_back(row);
  trim_workspace();
  return declined;
}

py::array_t<int32_t> measure(const Program& program, Images& images, const Keys& keys) {
  const uint64_t* key = keys_of(keys, images);
  py::array_t<int32_t> sizes({images.rows.size(), size_t(2)});
  int32_t* out = sizes.mutable_data();
  declined_by(images, [&](size_t row) {
    Size size = program.measure(images.rows[row], key[row]);
    out[2 * row] = size.height;
    out[2 * row + 1] = size.width;
    return true;
  });
  return sizes;
}

std::vector<size_t> run(const Program& program, Images& images, const Keys& keys,
                        std::vector<py::array> outs) {
  const uint64_t* key = keys_of(keys, images);
  std::vector<std::pair<uint8_t*, Size>> targets;
  for (py::array& out : outs) {
    require(out.ndim() == 4 && out.shape(1) == program.channels && (out.flags() & py::array::c_style) &&
                out.itemsize() == program.conversion.item_size &&
                reinterpret_cast<uintptr_t>(out.data()) % out.itemsize() == 0,
            "an output is an aligned, contiguous NCHW array of the program's type");
    auto* data = static_cast<uint8_t*>(out.mutable_data());
    for (py::ssize_t row = 0; row < out.shape(0); ++row)
      targets.push_back({data + row * (out.nbytes() / out.shape(0)), {int(out.shape(2)), int(out.shape(3))}});
  }
  require(targets.size() == images.rows.size(), "every image needs an output");
  return declined_by(images, [&](size_t row) {
    return program.run(images.rows[row], key[row], targets[row].first, targets[row].second);
  });
}

}  // namespace

PYBIND11_MODULE(_image, module) {
  std::vector<std::string> instructions;
  for (const Loops* loops : available_loops()) instructions.push_back(loops->name);
  module.attr("INSTRUCTIONS") = instructions;
  module.attr("JPEG_LIBRARY") = jpeg_library();
  module.attr("PNG_LIBRARY") = png_library();

  py::class_<Images>(module, "Images")
      .def(py::init([](int channels) { return Images{channels, {}, {}}; }))
      .def("add_arrow", &Images::add_arrow)
      .def("add_array", &Images::add_array)
      .def("add_objects", &Images::add_objects);

  using Floats = std::array<float, kMostChannels>;
  py::class_<Program>(module, "Program")
      .def(py::init(&make_program))
      .def("convert_to_float32",
           [](Program& program, Floats scale, Floats shift) { program.conversion = {4, scale, shift, {}}; })
      .def("convert_by_table",
           [](Program& program, std::vector<uint16_t> table) {
             require(table.size() == 256u * program.channels, "a table has 256 entries to a channel");
             program.conversion = {2, {}, {}, std::move(table)};
           })
      .def("measure", &measure)
      .def("run", &run)
      .def("skim", [](const Program& program, Images& images, const Keys& keys) {
        const uint64_t* key = keys_of(keys, images);
        return declined_by(images, [&](size_t row) { return program.skim(images.rows[row], key[row]); });
      });
}
