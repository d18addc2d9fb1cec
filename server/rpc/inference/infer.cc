#include "server/rpc/inference/infer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/macros.h"
#include "common/text.h"
#include "server/engine/tensor_checks.h"
#include "server/framework/program.h"
#include "server/rpc/decode.h"
#include "server/rpc/inference/models.h"
#include "server/rpc/inference/tensors.h"

namespace lossd::server {
namespace {

using Message = inference::ModelInferRequest;

constexpr std::string_view kGradient = "grad.";
constexpr std::string_view kExtra = "extra.";
constexpr std::string_view kResident = "resident.";

Value ValueOf(const inference::InferParameter& parameter) {
  if (parameter.has_bool_param()) return parameter.bool_param();
  if (parameter.has_int64_param()) return parameter.int64_param();
  if (parameter.has_string_param()) return parameter.string_param();
  if (parameter.has_double_param()) return parameter.double_param();
  if (!parameter.has_uint64_param()) return {};
  const uint64_t number = parameter.uint64_param();
  return std::in_range<int64_t>(number) ? Value(static_cast<int64_t>(number))
                                        : Value(static_cast<double>(number));
}

// perf_analyzer has no parameters that are floats, so any may be a string.
Value AsOption(const OptionSpec* spec, Value value) {
  const auto* const text = std::get_if<std::string>(&value);
  if (spec == nullptr || text == nullptr) return value;
  using Type = OptionSpec::Type;
  if (double number = 0; spec->type == Type::kNumber && absl::SimpleAtod(*text, &number))
    return number;
  if (int64_t integer = 0; spec->type == Type::kInteger && absl::SimpleAtoi(*text, &integer))
    return integer;
  if (bool flag = false; spec->type == Type::kFlag && absl::SimpleAtob(*text, &flag)) return flag;
  return value;
}

void AddArgument(Argument argument, Call& call) {
  if (argument.name == kGradOutput && !call.grad_output) {
    call.grad_output = std::move(argument);
  } else {
    call.arguments.push_back(std::move(argument));
  }
}

Status TakeParameter(const Op& op, const std::string& name, const Value& value,
                     ComputeRequest& request) {
  Call& call = request.calls.front();
  // Triton's own, which it too ignores for a model that it does not batch.
  if (name.starts_with("triton_") || name == "priority" || name == "timeout") return Ok{};
  const bool names_resident = name.starts_with(kResident);
  if (!names_resident && name != "pool" && name != "device" && name != "on_mismatch" &&
      name != "wrt") {
    call.options[name] = AsOption(FindNamed(op.options, name), value);
    return Ok{};
  }

  const auto* const text = std::get_if<std::string>(&value);
  if (text == nullptr) return BadOption(Clip(name), FormatValue(value), "a string", "pass a name.");
  if (names_resident) AddArgument({name.substr(kResident.size()), ResidentRef{*text}}, call);
  if (name == "pool") request.pool = *text;
  if (name == "device") call.device = *text;
  if (name == "wrt")
    call.wrt = absl::StrSplit(*text, absl::MaxSplits(absl::ByAnyChar(", "), 2 * kMaxListLength),
                              absl::SkipEmpty());
  if (name == "on_mismatch") {
    if (*text != "error" && *text != "copy")
      return BadOption(name, FormatValue(value), "'error' or 'copy'", "pass one of them.");
    call.on_mismatch = *text == "copy" ? OnMismatch::kCopy : OnMismatch::kError;
  }
  return Ok{};
}

// Triton's ask for shared memory or for classes, so to ignore one would give a wrong answer.
template <class Tensor>
Status CheckNoParameters(const Tensor& tensor) {
  if (tensor.parameters().empty()) return Ok{};
  return Violation{
      .reason = reason::kInvalidOption,
      .arguments = {Clip(tensor.name())},
      .message = absl::StrCat(Quote(tensor.name()), " has the parameter ",
                              Quote(tensor.parameters().begin()->first), ", which lossd lacks."),
      .fix = "give parameters to the request alone, and send tensors in the message."};
}

Status TakeInput(const Message& message, int index, Inference& inference) {
  const Message::InferInputTensor& input = message.inputs(index);
  LOSSD_RETURN_IF_ERROR(CheckNoParameters(input));
  const bool is_raw = message.raw_input_contents_size() > 0;
  LOSSD_ASSIGN_OR_RETURN(InlineTensor tensor,
                         DecodeInput(input, is_raw ? &message.raw_input_contents(index) : nullptr,
                                     inference.storage.emplace_back()));
  AddArgument({input.name(), std::move(tensor)}, inference.request.calls.front());
  return Ok{};
}

Violation UnknownOutput(const std::string& name, const std::string& fix) {
  return {.reason = reason::kUnknownArgument,
          .arguments = {Clip(name)},
          .message = "there is no output " + Quote(name) + ".",
          .fix = fix};
}

void Want(const std::string& name, std::vector<std::string>& names) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

Status TakeOutput(const Message::InferRequestedOutputTensor& output, Inference& inference) {
  LOSSD_RETURN_IF_ERROR(CheckNoParameters(output));
  const std::string& name = output.name();
  if (name.starts_with(kGradient)) {
    Want(name.substr(kGradient.size()), inference.request.calls.front().wrt);
  } else if (name != "output" && !name.starts_with(kExtra)) {
    return UnknownOutput(name, "ask for 'output', 'grad.ARGUMENT' or 'extra.NAME'.");
  }
  Want(name, inference.outputs);
  return Ok{};
}

Status CheckCounts(const Message& message) {
  for (const auto& [list, length] :
       {std::pair<const char*, size_t>{"inputs", message.inputs_size()},
        {"outputs", message.outputs_size()},
        {"parameters", message.parameters_size()}}) {
    if (length > kMaxListLength)
      return TooMany(list, "entries", length, kMaxListLength, "pass only what the op takes.");
  }
  const int raw = message.raw_input_contents_size();
  if (raw == 0 || raw == message.inputs_size()) return Ok{};
  return Violation{.reason = reason::kMalformedTensor,
                   .arguments = {"raw_input_contents"},
                   .message = absl::StrCat("'raw_input_contents' has ", raw, " entries, for ",
                                           message.inputs_size(), " inputs."),
                   .fix = "give every input its bytes there, in order."};
}

}  // namespace

Result<Inference> Decode(const Message& message) {
  LOSSD_ASSIGN_OR_RETURN(const Op* const op,
                         FindModel(message.model_name(), message.model_version()));
  LOSSD_RETURN_IF_ERROR(CheckCounts(message));
  Inference inference = {{.calls = {{.op = op->name}}, .max_result_bytes = kMaxUnaryResultBytes}};
  Error error;
  const auto collect = [&](Status status) {
    if (status.ok()) return;
    Violation& violation = error.violations.emplace_back(std::move(status).error().violations[0]);
    violation.message = absl::StrCat(op->name, ": ", violation.message);
  };
  for (int index = 0; index < message.inputs_size(); ++index)
    collect(TakeInput(message, index, inference));
  // Sorted, since Protobuf's order changes from run to run, and would show in errors.
  Options parameters;
  for (const auto& [name, parameter] : message.parameters()) parameters[name] = ValueOf(parameter);
  for (const auto& [name, value] : parameters)
    collect(TakeParameter(*op, name, value, inference.request));
  for (const auto& output : message.outputs()) collect(TakeOutput(output, inference));
  if (!error.violations.empty()) return error;

  if (!inference.outputs.empty()) {
    Call& call = inference.request.calls.front();
    for (const std::string& name : call.wrt) Want(std::string(kGradient) + name, inference.outputs);
    call.gradients_only = std::ranges::all_of(
        inference.outputs, [](const std::string& name) { return name.starts_with(kGradient); });
  }
  return inference;
}

Status Encode(const CallResult& result, const std::vector<std::string>& outputs,
              inference::ModelInferResponse& response) {
  std::vector<DeviceTensor> tensors;
  if (result.output) tensors.push_back(*result.output);
  for (const DeviceTensor& gradient : result.gradients)
    tensors.emplace_back(gradient).name.insert(0, kGradient);
  for (const DeviceTensor& extra : result.extras)
    tensors.emplace_back(extra).name.insert(0, kExtra);

  for (const std::string& name : outputs.empty() ? NamesIn(tensors) : outputs) {
    const DeviceTensor* const tensor = FindNamed(tensors, name);
    if (tensor == nullptr) return UnknownOutput(name, SuggestName(name, NamesIn(tensors)));
    LOSSD_RETURN_IF_ERROR(AddOutput(name, *tensor, response));
  }
  (*response.mutable_parameters())["device"].set_string_param(result.device);
  return Ok{};
}

}  // namespace lossd::server
