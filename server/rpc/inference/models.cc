#include "server/rpc/inference/models.h"

#include <algorithm>
#include <utility>

#include "common/macros.h"
#include "common/text.h"
#include "kernels/primitives.h"
#include "proto/convert.h"
#include "server/framework/binding.h"
#include "server/framework/plan.h"
#include "server/ops/head_plan.h"
#include "server/ops/registry.h"
#include "server/rpc/inference/tensors.h"

namespace lossd::server {
namespace {

constexpr char kPlatform[] = "lossd";

// A "..." stands for one axis, but for none after others.
size_t RankOf(const ArgumentSpec& spec) {
  return 1 + std::ranges::count(spec.dimensions, ',') - (spec.dimensions.ends_with(",...") ? 1 : 0);
}

// With every size 1.
std::vector<Operand> InputsOf(const Op& declared) {
  const Op op = SpellOut(declared, 1);
  std::vector<Operand> inputs;
  for (const ArgumentSpec& spec : op.forms.front()) {
    if (spec.name == kNormalizers) continue;  // This protocol has no call that would use them.
    inputs.push_back(
        {spec.name, spec.is_float ? DType::kFloat32 : DType::kInt64, Shape(RankOf(spec), 1)});
  }
  return inputs;
}

// For the required inputs, and the default options.
Operand OutputOf(const Op& declared) {
  const Op op = SpellOut(declared, 1);
  std::vector<Operand> required = InputsOf(op);
  std::erase_if(required, [&](const Operand& input) {
    return FindNamed(op.forms.front(), input.name)->optional;
  });
  const BoundCall call = *Bind(op, required, {}, {});
  const CallPlan plan = CallPlan::Of(call, nullptr);
  return {"output", FindNamed(plan.results, "output")->dtype, plan.output_shape};
}

Shape AnySizes(const Operand& tensor) { return Shape(tensor.shape.size(), -1); }

void Describe(const Operand& tensor, inference::ModelMetadataResponse::TensorMetadata& metadata) {
  metadata.set_name(tensor.name);
  metadata.set_datatype(std::string(DatatypeOf(tensor.dtype)));
  Assign(metadata.mutable_shape(), AnySizes(tensor));
}

template <class Config>
Config& Configure(const Operand& tensor, Config& config) {
  config.set_name(tensor.name);
  config.set_data_type(IsFloat(tensor.dtype) ? inference::TYPE_FP32 : inference::TYPE_INT64);
  Assign(config.mutable_dims(), AnySizes(tensor));
  return config;
}

}  // namespace

std::string ModelVersion() { return std::to_string(kernels::kNumericsVersion); }

Result<const Op*> FindModel(const std::string& name, const std::string& version) {
  LOSSD_ASSIGN_OR_RETURN(const Op* const op, FindOp(name));
  if (version.empty() || version == ModelVersion()) return op;
  return Violation{
      .reason = reason::kUnknownOp,
      .arguments = {"model_version"},
      .message = Quote(name) + " has no version " + Quote(version) + ".",
      .expected = ModelVersion(),
      .actual = Clip(version),
      .fix = "leave it empty, or ask for the server's numerics version, " + ModelVersion() + "."};
}

inference::ModelMetadataResponse MetadataOf(const Op& op) {
  inference::ModelMetadataResponse metadata;
  metadata.set_name(op.name);
  metadata.add_versions(ModelVersion());
  metadata.set_platform(kPlatform);
  for (const Operand& input : InputsOf(op)) Describe(input, *metadata.add_inputs());
  Describe(OutputOf(op), *metadata.add_outputs());
  return metadata;
}

inference::ModelConfig ConfigOf(const Op& op) {
  inference::ModelConfig config;
  config.set_name(op.name);
  config.set_platform(kPlatform);
  // Any of them may be a resident instead.
  for (const Operand& input : InputsOf(op))
    Configure(input, *config.add_input()).set_optional(true);
  Configure(OutputOf(op), *config.add_output());
  return config;
}

}  // namespace lossd::server
