// A call that has passed every check that needs no device, and no tensor's bytes.

#ifndef LOSSD_SERVER_ENGINE_CHECKED_CALL_H_
#define LOSSD_SERVER_ENGINE_CHECKED_CALL_H_

#include <optional>
#include <string>
#include <vector>

#include "server/engine/request.h"
#include "server/framework/program.h"

namespace lossd::server {

struct CheckedArgument : Operand {
  int64_t bytes() const { return ByteCount(dtype, shape); }
  bool IsOn(const Device* device) const;
  bool IsCut() const { return !shards.empty(); }
  bool StaysPut() const { return IsTrained() || IsCut(); }
  bool IsTrained() const { return resident != nullptr && !resident->info.group.empty(); }

  std::optional<InlineTensor> tensor;  // Either this,
  StoredPtr resident;                  // or this.
  std::vector<Device*> devices;        // Where it is placed. Empty if it follows the call.
  std::string origin;
  int64_t pinned_version = 0;
};

struct CheckedCall {
  // Adds `violations` to `error` as this call's, along with its arguments.
  void Report(Violations violations, Error& error) const;

  // Whether the client asked for a result; and whether its bytes go there, as a kept output's do
  // not.
  bool Returns(const ResultSpec& result) const;
  bool Sends(const ResultSpec& result) const;

  // Sets the limit on a workspace that was left to the server, unless that is too small.
  bool ResizeWorkspace(int64_t limit);
  int64_t workspace_limit() const { return plan.workspace_cause.bytes + plan.scratch_limit; }

  int index = 0;
  std::string label;                       // Starts each of its messages.
  std::vector<CheckedArgument> arguments;  // In the order of the request, grad_output last.
  BoundCall bound;
  Device* named_device = nullptr;
  OnMismatch on_mismatch = OnMismatch::kError;
  std::optional<Naming> keep;

  CallPlan plan;                       // Without memory.
  bool has_default_workspace = false;  // Its cause is an option that was not given.
};

// Ends the fix of a DEVICE_MISMATCH.
inline const char* MismatchAlternative(const CheckedArgument& argument) {
  if (argument.IsCut()) return "; a sharded resident is never copied.";
  return argument.IsTrained() ? "; a resident in training is never copied."
                              : ", or pass on_mismatch=\"copy\".";
}

// Faults go to `error`, and the result is then fit only for Report.
CheckedCall CheckCall(const Engine& engine, const ComputeRequest& request, int index, Error& error);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_CHECKED_CALL_H_
