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

void Run(const CountKept& args) {
  for (int64_t i = 0; i < args.count; ++i) {
    if (i % kSegment == 0) args.counts[i / kSegment] = 0;
    if (args.targets[i] != args.ignore_index) ++args.counts[i / kSegment];
  }
}

void Run(const ListKept& args) {
  int64_t kept = 0;
  for (int64_t i = 0; i < args.counted.count; ++i) {
    if (args.counted.targets[i] == args.counted.ignore_index) continue;
    args.targets[kept] = args.counted.targets[i];
    args.places[kept++] = i;
  }
}

void reference::RunCopyRows(const CopyRows& args, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t i = 0; i < args.width; ++i)
      Store(args.out, OutStart(args, row) + i, Load(args.in, InStart(args, row) + i));
  }
}

}  // namespace lossd::kernels
