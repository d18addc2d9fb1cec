// Work on one device or several, as data. A site is one of those devices, by its place in a list.

#ifndef LOSSD_SERVER_RUNTIME_SCHEDULE_H_
#define LOSSD_SERVER_RUNTIME_SCHEDULE_H_

#include <functional>
#include <variant>
#include <vector>

#include "server/devices/device.h"

namespace lossd::server {

// The one way in which a call's bytes cross between devices. They are what an earlier stage wrote.
struct Transfer {
  int from_site;
  const void* from;
  int to_site;
  void* to;
  int64_t bytes;
};

// Bytes of the host's that a site's kernels read, such as a list of addresses.
struct Write {
  int site;
  std::vector<std::byte> bytes;
  void* to;
};

// Kernels that are made only when their turn comes, so that a long loop takes no memory. No turn
// needs more scratch than the first or the last.
struct Loop {
  int site;
  int64_t turns;
  std::function<std::vector<Kernel>(int64_t turn)> kernels;
};

// Words that the host needs, such as a check's outcome or a count.
struct WordRead {
  int site;
  const int64_t* from;
  size_t slot;
  int64_t count = 1;
};

// Each site fetches its transfers and writes, runs its loops and reads its words. Then all sites
// join.
struct Stage {
  void Launch(int site, std::vector<Kernel> kernels) {
    loops.push_back({site, 1, [all = std::move(kernels)](int64_t) { return all; }});
  }

  std::vector<Transfer> transfers;
  std::vector<Loop> loops;
  std::vector<WordRead> reads;
  std::vector<Write> writes;
};

// Stages that are made turn by turn, as a Loop's kernels are. They may take far longer than their
// memory suggests, so they pause for other work.
struct Repeat {
  int64_t turns;  // At least one. Each has stages, and each of those a loop.
  std::function<std::vector<Stage>(int64_t turn)> stages;
};

// It ends with a Stage.
using Schedule = std::vector<std::variant<Stage, Repeat>>;

// The most that any of a site's kernels needs on `device`.
int64_t ScratchBytes(const Schedule& schedule, int site, const Device& device);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RUNTIME_SCHEDULE_H_
