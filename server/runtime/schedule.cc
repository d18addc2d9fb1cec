#include "server/runtime/schedule.h"

#include <algorithm>

namespace lossd::server {
namespace {

template <class Visit>
void VisitEnds(int64_t turns, Visit visit) {
  if (turns > 0) visit(0);
  if (turns > 1) visit(turns - 1);
}

}  // namespace

int64_t ScratchBytes(const Schedule& schedule, int site, const Device& device) {
  int64_t most = 0;
  const auto measure = [&](const Stage& stage) {
    for (const Loop& loop : stage.loops) {
      VisitEnds(loop.site == site ? loop.turns : 0, [&](int64_t turn) {
        for (const Kernel& kernel : loop.kernels(turn))
          most = std::max(most, device.ScratchBytes(kernel));
      });
    }
  };
  for (const auto& step : schedule) {
    if (const auto* const repeat = std::get_if<Repeat>(&step)) {
      VisitEnds(repeat->turns,
                [&](int64_t turn) { std::ranges::for_each(repeat->stages(turn), measure); });
    } else {
      measure(std::get<Stage>(step));
    }
  }
  return most;
}

}  // namespace lossd::server
