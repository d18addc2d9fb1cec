// A stable radix sort, least significant digit first. In each pass, a block counts its chunk's
// digits, a warp for each digit sums those counts, and the block sends its entries to their places.
//
// An entry is a position with its row in the bits above, so that no pass has to look the row up.

#include <bit>

#include "kernels/cuda/grid.cuh"

namespace lossd::kernels::cuda {
namespace {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;  // And the threads of a block.
constexpr int kWarps = kDigits / kWarp;
constexpr int kEach = 16;  // A thread's entries, which it loads together.
constexpr int kChunk = kDigits * kEach;

struct Pass {
  const int64_t* rows;
  int64_t count;
  int64_t chunks;
  int position_bits;
  bool looks_up;        // Whether the rows are too long for their entries.
  int shift;            // Of the digit in a row.
  uint64_t kept;        // The bits of an entry that it writes.
  const int64_t* from;  // Null in the first pass, whose positions are in order.
  int64_t* to;
  int64_t* counts;  // [digits, chunks]. SumCounts turns each into the sum of those before it.
  int64_t* totals;  // Of each digit.
};

// The sum of the values of this thread and of the earlier ones in its warp.
LOSSD_DEVICE int64_t RunningSum(int64_t value) {
  LOSSD_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t before = __shfl_up_sync(kWholeWarp, value, distance);
    if (Lane() >= distance) value += before;
  }
  return value;
}

// A thread's entries of a chunk, each with its rank among the warp's that have the same digit.
class RankedEntries {
 public:
  // Leaves the count of each digit in `counts`.
  LOSSD_DEVICE RankedEntries(const Pass& pass, int64_t chunk, int (&counts)[kDigits]) {
    const int64_t first = chunk * kChunk + WarpInBlock() * (kEach * kWarp) + Lane();
    left_ = static_cast<int>(Least(pass.count - first, kChunk));
    Read(pass, first);
    Unrolled<kDigits / kWarp>([&](int n) { counts[n * kWarp + Lane()] = 0; });
    __syncwarp();
    Unrolled<kEach>([&](int n) {
      const unsigned peers = __match_any_sync(kWholeWarp, Has(n) ? digits_[n] : kDigits);
      ranks_[n] = counts[digits_[n]] + __popc(peers & ((1U << Lane()) - 1));
      __syncwarp();  // Every peer has read the count before the last one moves it on.
      if (Has(n) && peers >> Lane() == 1) counts[digits_[n]] = ranks_[n] + 1;
      __syncwarp();
    });
  }

  // `places` has that of the warp's first entry of each digit.
  LOSSD_DEVICE void Send(const Pass& pass, const int64_t (&places)[kDigits]) const {
    Unrolled<kEach>([&](int n) {
      if (Has(n))
        pass.to[places[digits_[n]] + ranks_[n]] = static_cast<int64_t>(entries_[n] & pass.kept);
    });
  }

 private:
  LOSSD_DEVICE bool Has(int n) const { return n * kWarp < left_; }

  LOSSD_DEVICE void Read(const Pass& pass, int64_t first) {
    const auto digit = [](uint64_t bits, int shift) {
      return static_cast<int>(bits >> shift) & (kDigits - 1);
    };
    const int64_t* const from = (pass.from != nullptr ? pass.from : pass.rows) + first;
    Unrolled<kEach>([&](int n) { entries_[n] = Has(n) ? from[n * kWarp] : 0; });
    if (pass.from == nullptr) {
      Unrolled<kEach>([&](int n) {
        digits_[n] = digit(entries_[n], 0);
        entries_[n] = entries_[n] << pass.position_bits | (first + n * kWarp);
      });
    } else if (pass.looks_up) {
      Unrolled<kEach>([&](int n) { digits_[n] = digit(pass.rows[entries_[n]], pass.shift); });
    } else {
      Unrolled<kEach>(
          [&](int n) { digits_[n] = digit(entries_[n], pass.position_bits + pass.shift); });
    }
  }

  int left_;  // The entries from this thread's first on.
  uint64_t entries_[kEach];
  int digits_[kEach];
  int ranks_[kEach];
};

__global__ void __launch_bounds__(kDigits) CountDigits(const Pass pass) {
  __shared__ int counts[kWarps][kDigits];
  for (int64_t chunk = blockIdx.x; chunk < pass.chunks; chunk += gridDim.x) {
    const RankedEntries entries(pass, chunk, counts[WarpInBlock()]);
    __syncthreads();
    int count = 0;
    Unrolled<kWarps>([&](int warp) { count += counts[warp][threadIdx.x]; });
    pass.counts[threadIdx.x * pass.chunks + chunk] = count;
    __syncthreads();  // The next chunk clears the counts.
  }
}

__global__ void __launch_bounds__(kBlockThreads) SumCounts(const Pass pass) {
  constexpr int kInFlight = 4;
  WarpLoop(kDigits, [&](int64_t digit) {
    int64_t* const counts = pass.counts + digit * pass.chunks;
    int64_t total = 0;
    for (int64_t first = Lane(); first - Lane() < pass.chunks; first += kInFlight * kWarp) {
      int64_t own[kInFlight];
      Unrolled<kInFlight>(
          [&](int n) { own[n] = first + n * kWarp < pass.chunks ? counts[first + n * kWarp] : 0; });
      Unrolled<kInFlight>([&](int n) {
        if (first - Lane() + n * kWarp >= pass.chunks) return;
        const int64_t sum = total + RunningSum(own[n]);
        if (first + n * kWarp < pass.chunks) counts[first + n * kWarp] = sum - own[n];
        total = __shfl_sync(kWholeWarp, sum, kWarp - 1);
      });
    }
    if (Lane() == 0) pass.totals[digit] = total;
  });
}

// Each thread works out the places of one digit. A lone chunk needs no counts but its own.
__global__ void __launch_bounds__(kDigits, 2) PlaceDigits(const Pass pass) {
  __shared__ int counts[kWarps][kDigits];
  __shared__ int64_t places[kWarps][kDigits];
  __shared__ int64_t warp_totals[kWarps];
  const unsigned digit = threadIdx.x;
  for (int64_t chunk = blockIdx.x; chunk < pass.chunks; chunk += gridDim.x) {
    int64_t total = pass.chunks > 1 ? pass.totals[digit] : 0;
    int64_t place = pass.chunks > 1 ? pass.counts[digit * pass.chunks + chunk] : 0;
    const RankedEntries entries(pass, chunk, counts[WarpInBlock()]);
    __syncthreads();
    if (pass.chunks == 1) Unrolled<kWarps>([&](int warp) { total += counts[warp][digit]; });
    const int64_t running = RunningSum(total);
    if (Lane() == kWarp - 1) warp_totals[WarpInBlock()] = running;
    __syncthreads();
    place += running - total;
    Unrolled<kWarps>([&](int warp) { place += warp < WarpInBlock() ? warp_totals[warp] : 0; });
    Unrolled<kWarps>([&](int warp) {
      places[warp][digit] = place;
      place += counts[warp][digit];
    });
    __syncthreads();
    entries.Send(pass, places[WarpInBlock()]);
  }
}

}  // namespace

int64_t ScratchBytes(const SortByRow& args, int /*multiprocessors*/) {
  const int64_t chunks = CeilDiv(args.count, kChunk);
  return chunks > 1 ? kDigits * (chunks + 1) * int64_t{sizeof(int64_t)} : 0;
}

cudaError_t Launch(const SortByRow& args, const LaunchContext& context) {
  if (args.count == 0) return cudaSuccess;
  const auto bits_below = [](int64_t bound) {
    return 64 - std::countl_zero(static_cast<uint64_t>(bound - 1) | 1);
  };
  const int row_bits = bits_below(args.row_count);
  Pass pass = {.rows = args.rows,
               .count = args.count,
               .chunks = CeilDiv(args.count, kChunk),
               .position_bits = bits_below(args.count)};
  pass.looks_up = row_bits + pass.position_bits > 64;
  if (pass.chunks > 1) {
    pass.totals = reinterpret_cast<int64_t*>(context.scratch);
    pass.counts = pass.totals + kDigits;
  }
  const Grid grid = {BlocksFor(pass.chunks, 1, context), kDigits};
  for (int64_t left = CeilDiv(row_bits, kDigitBits); left > 0; --left) {
    pass.to = left % 2 == 1 ? args.order : args.spare;
    pass.kept = left == 1 || pass.looks_up ? (uint64_t{1} << pass.position_bits) - 1 : UINT64_MAX;
    if (pass.chunks > 1) {
      LOSSD_CUDA_TRY(Start(CountDigits, grid, context, pass));
      LOSSD_CUDA_TRY(Start(SumCounts, WarpForEach(kDigits, context), context, pass));
    }
    LOSSD_CUDA_TRY(Start(PlaceDigits, grid, context, pass));
    pass.from = pass.to;
    pass.shift += kDigitBits;
  }
  return cudaSuccess;
}

}  // namespace lossd::kernels::cuda
