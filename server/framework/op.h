// An op is declared once, as data. Its checks, its error text, Describe and docs/ops.md all come
// from that declaration.

#ifndef LOSSD_SERVER_FRAMEWORK_OP_H_
#define LOSSD_SERVER_FRAMEWORK_OP_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/framework/options.h"
#include "server/runtime/layout.h"

namespace lossd::server {

// The dimensions of an argument whose shape must broadcast to that of an earlier "...".
inline constexpr char kBroadcast[] = "broadcast";

// In an argument's name, this makes it stand for a list: "weight.{i}" is "weight.0", "weight.1" and
// so on. In its dimensions, it marks a size that each has for itself.
inline constexpr char kNumber[] = "{i}";
inline constexpr int64_t kMostNumbered = 512;

struct ArgumentSpec {
  ArgumentSpec Optional() && {
    optional = true;
    return std::move(*this);
  }
  ArgumentSpec Differentiable() && {
    differentiable = true;
    return std::move(*this);
  }
  // Of all such arguments of a form, the call works on as many rows as the shortest has.
  ArgumentSpec Shardable() && {
    shardable = true;
    return std::move(*this);
  }

  std::string name;
  bool is_float = true;
  // Letters and numbers with commas between, and at most one "..." for any run of axes. Within a
  // form, each means the same sizes wherever it stands.
  std::string dimensions;
  bool optional = false;
  bool differentiable = false;
  bool shardable = false;
};

inline ArgumentSpec Float(std::string name, std::string dimensions) {
  return {std::move(name), true, std::move(dimensions)};
}

inline ArgumentSpec Index(std::string name, std::string dimensions) {
  return {std::move(name), false, std::move(dimensions)};
}

// One way to call an op.
using Form = std::vector<ArgumentSpec>;

// What an op knows of an argument before its bytes arrive.
struct Operand {
  int64_t count() const { return ElementCount(shape); }

  std::string name;
  DType dtype = {};
  Shape shape;
  std::vector<RowRange> shards;  // None, unless it is cut over several devices.
};

// Null if it is not there.
template <class Named>
const Named* FindNamed(const std::vector<Named>& items, std::string_view name) {
  for (const Named& item : items) {
    if (item.name == name) return &item;
  }
  return nullptr;
}

template <class Named>
std::vector<std::string> NamesIn(const std::vector<Named>& items) {
  std::vector<std::string> names;
  names.reserve(items.size());
  for (const Named& item : items) names.push_back(item.name);
  return names;
}

struct Op;

// A call whose operands fit one of its op's forms, and whose options have their types and ranges.
struct BoundCall {
  bool Has(std::string_view name) const { return FindNamed(operands, name) != nullptr; }
  const Operand& operator[](std::string_view name) const { return *FindNamed(operands, name); }
  bool WantsGradient(std::string_view name) const;
  bool Accumulates(std::string_view name) const;
  // The rows of a shardable argument that each of the call's devices works on.
  std::vector<RowRange> Cut(std::string_view name) const;

  const Op* op = nullptr;
  std::shared_ptr<const Op> spelled_out;  // Owns `op`, if that has numbered arguments.
  const Form* form = nullptr;
  std::vector<Operand> operands;  // In the form's order.
  BoundOptions options;
  std::vector<std::string> wrt;
  std::vector<std::string> accumulated;  // Those of `wrt` whose gradients stay on the server.
  bool gradients_only = false;
  bool is_in_host_memory = false;  // As are all its shards, so that none needs a copy.
  int home = 0;  // The shard whose device has the other arguments, and gets the results.
};

class Program;

struct Op {
  std::string name;
  std::string summary;
  std::vector<Form> forms;  // A call that fits none is judged by the nearest, then the earliest.
  std::vector<OptionSpec> options;
  std::string returns;

  // Optional. Gives a well-known slip its own fix; `operands` fit no form.
  void (*advise)(const std::vector<Operand>& operands, Violation& violation) = nullptr;
  // Optional. Checks what the declaration cannot say.
  void (*check)(const BoundCall& call, Violations& violations) = nullptr;
  // Lists the call's results, workspace and kernels. It must depend on `call` alone.
  void (*emit)(const BoundCall& call, Program& program) = nullptr;
};

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_OP_H_
