#include "kernels/math/indices.h"

#include <algorithm>
#include <utility>

#include "kernels/host_kernels.h"
#include "kernels/math/bags.h"
#include "kernels/math/elements.h"

namespace lossd::kernels {

void RecordBad(int64_t* first_bad, int64_t position) {
  int64_t seen = __atomic_load_n(first_bad, __ATOMIC_RELAXED);
  while (position < seen && !__atomic_compare_exchange_n(first_bad, &seen, position, /*weak=*/true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

void Run(const WidenIndices& args, Range elements) {
  const WidenIndices local = args;  // A copy, which the stores below cannot alias.
  const auto widen = [&](IndicesIn in) LOSSD_LOOP_BODY {
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      const int64_t index = Load(in, i);
      const bool is_good = Allows(local, index);
      if (!is_good) [[unlikely]]
        RecordBad(local.first_bad, i);
      local.out[i] = is_good ? Shifted(local, index) : 0;
    }
  };
  // The usual type gets a loop of its own, with no dispatch inside.
  local.in.type == DType::kInt64 ? widen({local.in.data, DType::kInt64}) : widen(local.in);
}

void Run(const KeyIndices& args, Range positions) {
  const KeyIndices local = args;  // A copy, which the stores below cannot alias.
  for (int64_t i = positions.begin; i < positions.end;) {
    const int64_t table = TableAt(local, i);
    const bool is_last = table + 1 == local.tables.count;
    const int64_t end =
        is_last ? positions.end : Least(positions.end, TableStart(local, table + 1));
    for (; i < end; ++i) {
      const int64_t index =
          local.in.type == DType::kInt64 ? Load(IndicesIn{local.in.data}, i) : Load(local.in, i);
      if (!WriteKey(local, i, table, index)) continue;
      RecordBad(local.first_bad, i);
      RecordBad(local.first_bad_table, table);
    }
  }
}

void Run(const OffsetsToBounds& args) {
  int64_t previous = 0;
  args.bounds[args.bags] = args.total;
  for (int64_t i = 0; i < args.count; ++i) {
    const int64_t offset = Load(args.offsets, i);
    if (!Allows(args, i, offset, previous)) return RecordBad(args.first_bad, i);
    args.bounds[i] = previous = offset;
  }
}

void Run(const ResetBounds& args) {
  if (*args.first_bad == kNoneBad) return;
  std::fill_n(args.bounds, args.bags, 0);
  args.bounds[args.bags] = args.total;
}

void Run(const Scan& args) {
  int64_t sum = 0;
  args.out[0] = 0;
  for (int64_t i = 0; i < args.count; ++i) {
    const int64_t length = Load(args.lengths, i);
    if (length < 0 || length > args.limit - sum) return RecordBad(args.first_bad, i);
    args.out[i + 1] = sum += length;
  }
  if (args.must_reach_limit && sum < args.limit && args.count > 0) {
    RecordBad(args.first_bad, args.count - 1);
  }
}

void Run(const DistinctRows& args) {
  const DistinctRows local = args;  // A copy, which the stores below cannot alias.
  int64_t found = 0;
  int64_t previous = -1;
  for (int64_t i = 0; i < local.lookup.count; ++i) {
    const int64_t row = SortedRow(local, i);
    local.slots[i] = found;
    if (row == local.lookup.padding_row) continue;
    // A repeated row is written again, since a branch on it would often be mispredicted.
    found += row != std::exchange(previous, row) ? 1 : 0;
    local.rows[found - 1] = RowInTable(local.lookup, row);
  }
  local.slots[local.lookup.count] = *local.found = found;
}

void Run(const ListTerms& args, Range sorted_positions) {
  const ListTerms local = args;  // A copy, which the stores cannot alias.
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) ListTerm(local, i);
}

void Run(const NumberRows& args, Range sorted_positions) {
  for (int64_t i = sorted_positions.begin; i < sorted_positions.end; ++i) NumberPosition(args, i);
}

void Run(const CountBelow& args) {
  for (int64_t i = 0; i < args.count; ++i) SearchAndCount(args, i);
}

}  // namespace lossd::kernels
