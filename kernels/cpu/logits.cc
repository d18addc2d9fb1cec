#include "kernels/math/logits.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiles.h"
#include "kernels/math/largest.h"

namespace lossd::kernels::LOSSD_ISA {

void RunShapeLogits(const ShapeLogits& args, Range rows) {
  const LogitShape shape = args.shape;
  TileReader reader;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ForEachTile(args.classes, [&](int64_t first, int64_t count) {
      float* const logits = args.logits + row * args.classes + first;
      const float* const bias =
          args.bias.data != nullptr ? reader.Read(args.bias, {first, count}) : nullptr;
      ForEachVector(count, [&](int64_t i, auto vector) LOSSD_LOOP_BODY {
        Floats logit = vector.Load(logits + i);
        if (bias != nullptr) logit = logit + vector.Load(bias + i);
        vector.Store(Canonical(Shaped(logit, shape)), logits + i);
      });
    });
  }
}

// Few vectors have a logit that enters the heap.
void RunKeepLargest(const KeepLargest& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* const logits = args.logits + row * args.classes;
    float least = LogitOf(args.heaps[row * args.k]);
    ForEachVector(args.classes, [&](int64_t first, auto vector) LOSSD_LOOP_BODY {
      if (All(vector.Load(logits + first) <= Floats(least))) return;
      for (int64_t column = first; column < Least(first + kLanes, args.classes); ++column) {
        if (MayEnter(logits[column], least)) least = Offer(args, row, column);
      }
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
