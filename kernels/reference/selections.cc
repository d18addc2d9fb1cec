#include "kernels/math/selections.h"

#include "kernels/reference/kernels.h"

namespace lossd::kernels {

void Run(const PickedLoss& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) PickRow(args, row);
}

void Run(const HardestTriplets& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (!PickTriplet(args, row, args.squares + row * args.count, 1)) RecordBad(args.first_bad, row);
  }
}

void Run(const MaskRows& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const bool ignored = args.targets[row] == args.ignore_index;
    for (int64_t i = row * args.width; i < (row + 1) * args.width; ++i) {
      args.out[i] = ignored ? 0.0F : Canonical(Load(args.in, i));
    }
  }
}

void reference::RunCopyRows(const CopyRows& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const bool is_kept = IsKept(args, row);
    for (int64_t i = 0; i < args.width; ++i) {
      Store(args.out, row * args.out_stride + i,
            is_kept ? Load(args.in, row * args.in_stride + i) : 0.0F);
    }
  }
}

void reference::RunBestClasses(const BestClasses& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* const logits = args.logits + row * args.classes;
    float maximum = -kInfinity;
    args.out[row] = 0;
    for (int64_t c = 0; c < args.classes; ++c) {
      if (!(logits[c] > maximum)) continue;
      maximum = logits[c];
      args.out[row] = c;
    }
  }
}

}  // namespace lossd::kernels
