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

std::vector<Step> steps_of(py::handle described);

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
  auto take_amount = [&](const char* name, Amount& amount) {
    if (!fields.contains(name)) return;
    amount = {fields[name].attr("values").cast<std::vector<double>>(),
              fields[name].attr("continuous").cast<bool>()};
    require(amount.values.size() > size_t(amount.continuous), name);
  };
  choose("kind", step.kind,
         {"Resize", "CenterCrop", "ProcessorCrop", "RandomCrop", "RandomResizedCrop", "RandomHorizontalFlip",
          "RandomVerticalFlip", "Pad", "ScaleJitter", "RandomShortestSize", "Letterbox", "AspectBuckets", "Affine",
          "Adjust", "Blur", "Erase", "Choice"});
  choose("interpolation", step.filter, {"nearest", "bilinear", "bicubic"});
  choose("padding_mode", step.border, {"constant", "edge", "reflect", "symmetric"});
  choose("rounding", step.rounding, {"none", "nearest", "toward_zero"});
  choose("operation", step.operation,
         {"brightness", "contrast", "saturation", "hue", "exact_hue", "sharpness", "posterize", "solarize",
          "solarize_add", "autocontrast", "equalize", "channels"});
  take("first_draw", step.first_draw);
  take("height", step.size.height);
  take("width", step.size.width);
  take("short_side", step.short_side);
  take("max_size", step.max_size);
  take("padding", step.padding);
  take("pad_if_needed", step.pad_if_needed);
  take("pads_before", step.pads_before);
  take("fill", step.fill);
  take("scale", step.scale);
  take("ratio", step.ratio);
  take("p", step.probability);
  take("sizes", step.sizes);
  take("centered", step.centered);
  take("rounds", step.rounds);
  take("relative", step.relative);
  take("expand", step.expand);
  take("center", step.center);
  take("per_pixel", step.per_pixel);
  take("weights", step.weights);
  take("count", step.count);
  take("repeats", step.repeats);
  take_amount("amount", step.amount);
  take_amount("angle", step.angle);
  take_amount("zoom", step.zoom);
  take_amount("shift_x", step.shift_x);
  take_amount("shift_y", step.shift_y);
  take_amount("shear_x", step.shear_x);
  take_amount("shear_y", step.shear_y);
  if (fields.contains("palette")) {
    auto palette = py::array::ensure(fields["palette"], py::array::c_style);
    require(palette && palette.ndim() == 2, "a palette has a row of entries for each channel");
    auto* entries = static_cast<const uint8_t*>(palette.data());
    step.palette = {{entries, entries + palette.nbytes()}, size_t(palette.shape(1))};
  }
  if (fields.contains("options"))
    for (py::handle option : fields["options"]) step.options.push_back(steps_of(option));
  require(step.weights.size() == step.options.size() && (!step.count || !step.options.empty()), "weights");
  require(step.kind != Step::Kind::aspect_buckets || !step.sizes.empty(), "sizes");
  require(step.center.empty() || step.center.size() == 2, "center");
  return step;
}

std::vector<Step> steps_of(py::handle described) {
  std::vector<Step> steps;
  for (py::handle fields : described) steps.push_back(step_of(fields.cast<py::dict>()));
  return steps;
}

Chain make_chain(const py::list& steps, const py::list& erasing, int channels) {
  require(channels == 1 || channels == 3, "an image has 1 or 3 channels");
  return {steps_of(steps), steps_of(erasing), channels, {}};
}

Program make_program(std::optional<Chain> shared, std::vector<Chain> outputs, int channels, bool exif,
                     int64_t max_pixels, const std::string& instructions) {
  require((channels == 1 || channels == 3) && !outputs.empty(), "a program has 1 or 3 channels, and outputs");
  Program program{std::move(shared), std::move(outputs), channels, exif, max_pixels, nullptr};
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

// Each row's height, width and orientation as stored: zeros where the row is declined.
py::array_t<int32_t> headers(Images& images) {
  py::array_t<int32_t> result({images.rows.size(), size_t(3)});
  int32_t* out = result.mutable_data();
  WithoutGil unlocked;
  for (Image& image : images.rows) {
    Header header = image.read_header() ? image.header : Header{{}, 0};
    *out++ = header.size.height;
    *out++ = header.size.width;
    *out++ = header.orientation;
  }
  return result;
}

// Each output's height and width for each row: zeros where the row is declined.
py::array_t<int32_t> measure(const Program& program, Images& images, const Keys& keys) {
  const uint64_t* key = keys_of(keys, images);
  size_t rows = images.rows.size();
  py::array_t<int32_t> result({program.outputs.size(), rows, size_t(2)});
  int32_t* out = result.mutable_data();
  std::vector<Size> sizes(program.outputs.size());
  declined_by(images, [&](size_t row) {
    program.measure(images.rows[row], key[row], sizes.data());
    for (size_t output = 0; output < sizes.size(); ++output) {
      out[2 * (output * rows + row)] = sizes[output].height;
      out[2 * (output * rows + row) + 1] = sizes[output].width;
    }
    return true;
  });
  return result;
}

// For each output, `outs` has arrays that together hold all rows.
std::vector<size_t> run(const Program& program, Images& images, const Keys& keys,
                        std::vector<std::vector<py::array>> outs) {
  const uint64_t* key = keys_of(keys, images);
  size_t count = program.outputs.size(), rows = images.rows.size();
  require(outs.size() == count, "every output needs arrays");
  std::vector<Place> places(rows * count);
  for (size_t output = 0; output < count; ++output) {
    const Chain& chain = program.outputs[output];
    size_t row = 0;
    for (py::array& out : outs[output]) {
      require(out.ndim() == 4 && out.shape(1) == chain.channels && (out.flags() & py::array::c_style) &&
                  out.itemsize() == chain.conversion.item_size && row + out.shape(0) <= rows &&
                  reinterpret_cast<uintptr_t>(out.data()) % out.itemsize() == 0,
              "an output is an aligned, contiguous NCHW array of the program's type");
      auto* data = static_cast<uint8_t*>(out.mutable_data());
      for (py::ssize_t i = 0; i < out.shape(0); ++i, data += out.nbytes() / out.shape(0))
        places[row++ * count + output] = {data, {int(out.shape(2)), int(out.shape(3))}};
    }
    require(row == rows, "every image needs an output");
  }
  return declined_by(images,
                     [&](size_t row) { return program.run(images.rows[row], key[row], &places[row * count]); });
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
      .def("add_objects", &Images::add_objects)
      .def("headers", &headers);

  using Floats = std::array<float, kMostChannels>;
  py::class_<Chain>(module, "Chain")
      .def(py::init(&make_chain))
      .def("convert_to_float32",
           [](Chain& chain, Floats scale, Floats shift) { chain.conversion = {4, scale, shift, {}}; })
      .def("convert_by_table", [](Chain& chain, std::vector<uint16_t> table) {
        require(table.size() == 256u * chain.channels, "a table has 256 entries to a channel");
        chain.conversion = {2, {}, {}, std::move(table)};
      });

  py::class_<Program>(module, "Program")
      .def(py::init(&make_program))
      .def("measure", &measure)
      .def("run", &run)
      .def("limit_index", [](Program& program, size_t bytes) { program.index->set_limit(bytes); })
      .def_property_readonly("index_bytes", [](const Program& program) { return program.index->bytes(); })
      .def("skim", [](const Program& program, Images& images, const Keys& keys) {
        const uint64_t* key = keys_of(keys, images);
        return declined_by(images, [&](size_t row) { return program.skim(images.rows[row], key[row]); });
      });
}
