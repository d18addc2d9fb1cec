#ifndef LOSSD_SERVER_FRAMEWORK_PLAN_H_
#define LOSSD_SERVER_FRAMEWORK_PLAN_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/framework/op.h"
#include "server/runtime/executor.h"
#include "server/runtime/terms_layout.h"

namespace lossd::server {

// The first element of an argument that failed a check.
struct BadElement {
  int64_t index;      // Counted in row-major order.
  std::string where;  // Such as "'target'[2,0]".
  std::string value;
  std::function<int64_t(int64_t)> integer_at;  // Reads any element of an index argument.
  std::function<int64_t(size_t)> word;         // Any that has been read, by its slot.
};

// Gives the reason, the message, what was expected, and the fix. The engine adds the rest.
using Explain = std::function<Violation(const BadElement&)>;

struct ResultSpec {
  // The last two are the parts of a training/gradient.h.
  enum class Role : uint8_t { kOutput, kGradient, kExtra, kAccumulated, kAccumulatedRows };

  int64_t bytes() const { return ByteCount(dtype, shape); }

  Role role;
  std::string name;
  DType dtype;
  Shape shape;
  int site = 0;
  bool is_shard = false;  // Of a gradient, which has a result for each site, in their order.
  size_t count_slot = 0;  // The word that says how many kAccumulatedRows there are.
  std::optional<TermsLayout> terms;  // If kAccumulated is not summed.
};

// What a call will do on its devices, as data.
//
// An op emits first without memory, which tells the engine how much to admit, and then with it. So
// the bound on memory cannot drift from the code, and an op, which only passes addresses on, cannot
// touch a device's memory or wait for it.
struct CallPlan {
  struct Memory {
    std::map<std::string, std::vector<const std::byte*>, std::less<>> arguments;  // Each shard.
    std::vector<std::byte*> results;
    std::vector<std::byte*> workspaces;  // By site.
    Executor::Words words;
  };

  struct Check {
    std::string argument;
    size_t slot;  // Of the word that has the first bad position.
    Explain explain;
  };

  // A part of the workspace that a caller can make smaller, for an error to name.
  struct WorkspaceCause {
    std::string argument;
    int64_t bytes = -1;
    std::string fix;  // A clause.
  };

  // The slots of two words.
  struct GradientShare {
    size_t first;
    size_t end;
  };

  // Emits `call`. With a null `memory`, every address in the kernels is null.
  static CallPlan Of(const BoundCall& call, const Memory* memory);

  Shape output_shape;
  std::vector<ResultSpec> results;
  Schedule schedule = {Stage()};  // Only home works in the first stage, and in the last.
  std::vector<Check> checks;
  size_t words = 0;
  std::map<std::string, GradientShare> gradient_shares;  // By argument.
  // Once this word is read, emit again: transfers may shrink, and a sparse gradient may grow.
  std::optional<size_t> awaited_count;
  std::vector<int64_t> workspace_bytes;  // By site.
  int64_t scratch_limit = kTooLarge;
  WorkspaceCause workspace_cause;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_PLAN_H_
