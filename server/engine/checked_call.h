// A call on its way through the engine. Each step fills in more of it.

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
  bool IsTrained() const { return resident != nullptr && !resident->info.group.empty(); }

  std::optional<InlineTensor> tensor;  // Either this,
  StoredPtr resident;                  // or this.
  std::vector<Device*> devices;        // Where it is placed. Empty if it follows the call.
  std::string origin;
  int64_t pinned_version = 0;
  BufferPtr buffer;  // On the call's device, from admission on.
};

// Where a result goes in the client's region.
struct SharedResult {
  int64_t offset = 0;
  std::shared_ptr<std::byte> memory;
};

struct CheckedCall {
  // Adds `violations` to `error` as this call's, along with its arguments.
  void Report(Violations violations, Error& error) const;

  // Whether the client asked for a result; and whether its bytes go there, as a kept output's do
  // not.
  bool Returns(const Program::ResultSpec& result) const;
  bool Sends(const Program::ResultSpec& result) const;

  // Halves the limit on its workspace, unless that was given or cannot be less.
  bool ShrinkWorkspace();

  int index = 0;
  std::string label;                       // Starts each of its messages.
  std::vector<CheckedArgument> arguments;  // In the order of the request, grad_output last.
  BoundCall bound;
  Device* named_device = nullptr;
  OnMismatch on_mismatch = OnMismatch::kError;
  std::optional<Naming> keep;

  // From the op's first, sizing, pass.
  std::vector<Program::ResultSpec> result_specs;
  std::vector<Program::Stage> sizing_stages;
  int64_t workspace_bytes = 0;
  int64_t scratch_limit = 0;
  Program::WorkspaceCause workspace_cause;
  bool has_default_workspace = false;  // Its cause is an option that was not given.

  // From placement.
  const Pool* pool = nullptr;
  Device* device = nullptr;
  std::shared_ptr<void> load;  // Counts the call on its device.

  // From admission.
  std::vector<std::optional<SharedResult>> shared_results;
  std::vector<BufferPtr> results;
  BufferPtr workspace;  // The kernels' scratch follows the op's own `workspace_bytes`.
};

// Ends the fix of a DEVICE_MISMATCH.
inline const char* MismatchAlternative(bool is_trained) {
  return is_trained ? "; a resident in training is never copied."
                    : ", or pass on_mismatch=\"copy\".";
}

// Checks all that can be known before placement and without any tensor's bytes. Faults go to
// `error`, and the result is then fit only for Report.
CheckedCall CheckCall(const Engine& engine, const ComputeRequest& request, int index, Error& error);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_CHECKED_CALL_H_
