#include "kernels/cpu/cross_entropy_blocks.h"
#include "kernels/cpu/product_blocks.h"
#include "kernels/host_kernels.h"

namespace lossd::kernels {

int64_t ScratchFloats(const CrossEntropy& args) {
  const int64_t rows = RowsPerBlock(args);
  if (rows > 0) return kBlockArrays * args.classes * rows;
  return args.classes + CeilDiv(args.classes, kBlock) * int64_t{sizeof(ClassBlock) / sizeof(float)};
}

int64_t ScratchFloats(const Product& args) { return ProductScratchOf(args).end; }

}  // namespace lossd::kernels
