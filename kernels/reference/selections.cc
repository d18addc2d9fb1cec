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

void reference::RunCopyRows(const CopyRows& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const bool is_kept = IsKept(args, row);
    for (int64_t i = 0; i < args.width; ++i) {
      Store(args.out, row * args.out_stride + i,
            is_kept ? Load(args.in, row * args.in_stride + i) : 0.0F);
    }
  }
}

}  // namespace lossd::kernels
