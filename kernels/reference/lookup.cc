#include "kernels/math/bags.h"
#include "kernels/math/elements.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/row_sum.h"

namespace lossd::kernels::reference {
namespace {

float LookedUp(const Lookup& lookup, int64_t position, int64_t column) {
  const int64_t row = lookup.rows[position];
  return Load(TableOf(lookup, row), RowInTable(lookup, row) * lookup.width + column);
}

float BagColumn(const Bag& args, int64_t bag, int64_t column) {
  float result = 0.0F;
  bool first = true;
  for (int64_t i = BagStart(args, bag); i < BagStart(args, bag + 1); ++i) {
    if (args.lookup.rows[i] == args.lookup.padding_row) continue;
    const float value = LookedUp(args.lookup, i, column);
    if (args.mode != BagMode::kMax) {
      result = Fma(value, LoadWeight(args.sample_weights, i), result);
    } else if (first || Beats(value, result)) {
      result = value;
      if (args.trace.winners != nullptr) {
        args.trace.winners[PlaceOfBag(args, bag) * args.lookup.width + column] =
            static_cast<uint32_t>(i);
      }
    }
    first = false;
  }
  return result;
}

float SegmentColumn(const SegmentSum& args, Range segment, int64_t column) {
  float sum = 0.0F;
  for (int64_t i = segment.begin; i < segment.end; ++i) {
    const int64_t position = args.order[i];
    const int64_t bag = BagOf(args, position);
    const int64_t element = bag * args.lookup.width + column;
    float term = Load(args.upstream, element);
    if (args.mode == BagMode::kMean) term /= args.trace.sizes[bag];
    if (args.mode == BagMode::kMax && args.trace.winners[element] != position) term = 0.0F;
    sum = Fma(term, LoadWeight(args.sample_weights, position), sum);
  }
  return args.divide_by_frequency ? sum / static_cast<float>(segment.end - segment.begin) : sum;
}

}  // namespace

void RunGather(const Gather& args, Range positions) {
  const int64_t width = args.lookup.width;
  for (int64_t i = positions.begin; i < positions.end; ++i) {
    for (int64_t column = 0; column < width; ++column) {
      Store(args.out, i * width + column, LookedUp(args.lookup, i, column));
    }
  }
}

void RunBag(const Bag& args, Range bags) {
  const int64_t width = args.lookup.width;
  for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
    const int64_t place = PlaceOfBag(args, bag);
    const float size = TraceBag(args, bag, place);
    const bool divide = args.mode == BagMode::kMean && size > 0.0F;
    for (int64_t column = 0; column < width; ++column) {
      const float result = BagColumn(args, bag, column);
      Store(args.out, place * width + column, divide ? result / size : result);
    }
  }
}

void RunSegmentSum(const SegmentSum& args, Range sorted_positions) {
  const int64_t width = args.lookup.width;
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) {
    const Range segment = {i, SegmentEnd(args, i)};
    if (segment.end == i) continue;
    for (int64_t column = 0; column < width; ++column) {
      Store(args.out, OutputRow(args, i) * width + column, SegmentColumn(args, segment, column));
    }
  }
}

void RunLookupDots(const LookupDots& args, Range positions) {
  const Lookup& lookup = args.lookup;
  for (int64_t i = positions.begin; i < positions.end; ++i) {
    const auto term = [&](int64_t column) {
      return LookedUp(lookup, i, column) *
             Load(args.upstream, args.bag_of[i] * lookup.width + column);
    };
    Store(args.out, i, lookup.rows[i] == lookup.padding_row ? 0.0F : RowSum(lookup.width, term));
  }
}

}  // namespace lossd::kernels::reference
