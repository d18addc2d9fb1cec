#include "kernels/cpu/cross_entropy_blocks.h"
#include "kernels/cpu/exact_blocks.h"
#include "kernels/cpu/product_blocks.h"
#include "kernels/host_kernels.h"

namespace lossd::kernels {

int64_t ScratchFloats(const CrossEntropy& args) {
  const int64_t rows = RowsPerBlock(args);
  if (rows > 0) return kBlockArrays * args.classes * rows;
  return args.classes + CeilDiv(args.classes, kBlock) * int64_t{sizeof(ClassBlock) / sizeof(float)};
}

int64_t ScratchFloats(const Product& args) { return ProductScratchOf(args).end; }

int64_t ScratchFloats(const RoundLines& args) {
  return Least(args.out.padded_lines(), kRoundedLineStep) * args.out.depth;
}

int64_t ScratchFloats(const ExactProduct& args) {
  return args.slice_products() * ExactScratchOf(args).size;
}

}  // namespace lossd::kernels
