#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiles.h"

namespace lossd::kernels::LOSSD_ISA {

void RunCopyRows(const CopyRows& args, Range rows) {
  TileReader reader;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const bool is_kept = IsKept(args, row);
    ForEachTile(args.width, [&](int64_t first, int64_t count) {
      const Slice to = {row * args.out_stride + first, count};
      if (!is_kept) return WriteTile(args.out, to, [](int64_t, auto) { return 0.0F; });
      const float* const from = reader.Read(args.in, {row * args.in_stride + first, count});
      WriteTile(args.out, to, [&](int64_t i, auto vector) { return vector.Load(from + i); });
    });
  }
}

}  // namespace lossd::kernels::LOSSD_ISA
