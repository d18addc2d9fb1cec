#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiles.h"

namespace lossd::kernels::LOSSD_ISA {

void RunCopyRows(const CopyRows& args, Range rows) {
  TileReader reader;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ForEachTile(args.width, [&](int64_t first, int64_t count) {
      const Slice to = {OutStart(args, row) + first, count};
      const float* const from = reader.Read(args.in, {InStart(args, row) + first, count});
      WriteTile(args.out, to, [&](int64_t i, auto vector) { return vector.Load(from + i); });
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
