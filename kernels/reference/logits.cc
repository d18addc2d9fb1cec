#include "kernels/math/logits.h"

#include "kernels/math/elements.h"
#include "kernels/math/largest.h"
#include "kernels/reference/kernels.h"

namespace lossd::kernels {

void reference::RunShapeLogits(const ShapeLogits& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < args.classes; ++column) {
      float& logit = args.logits[row * args.classes + column];
      if (args.bias.data != nullptr) logit += Load(args.bias, column);
      logit = Canonical(Shaped(logit, args.shape));
    }
  }
}

void reference::RunKeepLargest(const KeepLargest& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < args.classes; ++column) Offer(args, row, column);
  }
}

void Run(const SortLargest& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) SortRow(args, row);
}

void Run(const BendTargets& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) BendTarget(args, row);
}

}  // namespace lossd::kernels
