// Resamples and augments seeded noise with each instruction set that the processor has, and prints a hash.
#include <cstdio>
#include <random>

#include "canvas.h"

using namespace stoker;

int main() {
  for (const Loops* loops : available_loops()) {
    std::mt19937 random(1);
    auto below = [&](int limit) { return int(random() % limit); };
    uint64_t hash = 0;
    Resampler resampler;
    Canvas canvas;
    std::vector<Pass> passes;
    for (int round = 0; round < 420; ++round) {
      Size stored{1 + below(120), 1 + below(120)};
      std::vector<uint8_t> in(3 * stored.area());
      for (uint8_t& level : in) level = uint8_t(round % 2 ? random() : random() % 2 * 255);

      Step resize{}, flip{};
      resize.kind = Step::Kind::resize;
      resize.size = {1 + below(90), 1 + below(90)};
      resize.filter = Filter(round % 3);
      flip.kind = Step::Kind::horizontal_flip;
      flip.probability = 0.5;
      Step effect{};
      effect.operation = Operation(round / 3 % 14);
      effect.kind = effect.operation == Operation::warp   ? Step::Kind::affine
                    : effect.operation == Operation::blur ? Step::Kind::blur
                                                          : Step::Kind::adjust;
      effect.amount = {{0.1, round % 2 || effect.operation <= Operation::exact_hue ? 0.5 : 5}, true};
      effect.angle = effect.shift_x = {{-40, 40}, true};
      effect.zoom = {{0.5, 2}, true};
      effect.filter = Filter(round % 3);
      effect.size = {9, 5};
      effect.border = Border::reflect;
      std::vector<Step> steps{resize, flip, effect};
      if (!plan(steps, stored, 1 + below(8), round, 1 << 20, passes)) return 1;

      Conversion conversion{round % 4 ? 1 : 4, {0.0171f, 0.0175f, 0.0174f}, {-2.118f, -2.036f, -1.804f}, {}};
      std::vector<uint8_t> out(3 * resize.size.area() * conversion.item_size);
      Pixels pixels{in.data(), stored, 3, 3 * stored.width, 3, 1};
      Rect rect = resampler.prepare(passes[0], 1);
      resampler.run(*loops, pixels.part(rect), {out.data(), 3, &conversion});
      for (uint8_t byte : out) hash = (hash ^ byte) * 0x100000001B3u;

      Conversion levels;
      resampler.run(*loops, pixels.part(rect), {canvas.start(*loops, resize.size, 3), 3, &levels});
      if (!canvas.apply(passes[0].effects[0]) || !canvas.deliver({out.data(), 3, &conversion})) return 1;
      for (uint8_t byte : out) hash = (hash ^ byte) * 0x100000001B3u;
    }
    std::printf("%s %llu\n", loops->name, static_cast<unsigned long long>(hash));
  }
}
