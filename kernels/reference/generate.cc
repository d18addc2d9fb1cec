#include <cstring>

#include "kernels/math/elements.h"
#include "kernels/math/random.h"
#include "kernels/reference/kernels.h"

namespace lossd::kernels {

void Run(const Fill& args, Range elements) {
  char* const begin = static_cast<char*>(args.out) + elements.begin * args.width;
  const int64_t bytes = (elements.end - elements.begin) * args.width;
  if (args.pattern == 0) {
    std::memset(begin, 0, bytes);
    return;
  }
  // Doubles the filled part until it is the whole.
  std::memcpy(begin, &args.pattern, Least(args.width, bytes));
  for (int64_t done = args.width; done < bytes; done *= 2) {
    std::memcpy(begin + done, begin, Least(done, bytes - done));
  }
}

void reference::RunGenerate(const Generate& args, Range tiles) {
  for (int64_t i = tiles.begin * kTile; i < Least(args.count, tiles.end * kTile); ++i) {
    const int64_t index = args.first + i;
    const Words<uint32_t> words = {static_cast<uint32_t>(index),
                                   static_cast<uint32_t>(index >> 32)};
    Store(args.out, i, Sample<float>(args, words));
  }
}

}  // namespace lossd::kernels
