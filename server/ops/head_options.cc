#include "server/ops/head_options.h"

#include <array>

#include "common/text.h"
#include "server/framework/forms.h"

namespace lossd::server {
namespace {

constexpr double kLeast = 1e-30;
constexpr double kMost = 1e30;

// By its series, since the bits of std::cos and std::sin differ between libraries.
kernels::Margin MarginOf(double angle, double offset) {
  std::array<double, 2> cos_and_sin = {};
  double term = 1;
  for (int power = 0; power < 40; term *= angle / ++power)
    cos_and_sin[power % 2] += power % 4 < 2 ? term : -term;
  return {.cos_m = static_cast<float>(cos_and_sin[0]),
          .sin_m = static_cast<float>(cos_and_sin[1]),
          .m_sin_m = static_cast<float>(angle * cos_and_sin[1]),
          .offset = static_cast<float>(offset)};
}

kernels::LogitShape ShapeOf(const BoundOptions& options, const std::string& prefix) {
  const std::string cap = prefix + "softcap";
  return {.scale = static_cast<float>(options.Number(prefix + "logit_scale")),
          .cap = options.Has(cap) ? static_cast<float>(options.Number(cap)) : 0};
}

}  // namespace

Head HeadOf(const BoundCall& call) {
  const BoundOptions& options = call.options;
  Head head = {"input", "linear_weight", "linear_bias"};
  head.normalizes = options.values().contains("normalize") && options.Flag("normalize");
  head.shape = ShapeOf(options, "");
  if (!options.values().contains("arc_margin")) return head;
  const double angle = options.Number("arc_margin");
  const double offset = options.Number("cos_margin");
  if (angle != 0 || offset != 0) head.margin = MarginOf(angle, offset);
  return head;
}

Head TeacherOf(const BoundCall& call) {
  return {.input = "teacher_input",
          .weight = "teacher_weight",
          .bias = "teacher_bias",
          .shape = ShapeOf(call.options, "teacher_")};
}

OptionSpec Normalize() {
  return Flag("normalize",
              "Gives the rows of `input` and `linear_weight` the length 1, as "
              "`torch.nn.functional.normalize` does, so that their products are cosines.");
}

OptionSpec ArcMargin() {
  return Number(
      "arc_margin", 0, 0, 3.14,
      "With `normalize`, the target's cosine becomes cos(angle + m), or cosine - m sin(m) "
      "once the angle passes pi - m. In radians.");
}

OptionSpec CosMargin() {
  return Number("cos_margin", 0, 0, 2,
                "With `normalize`, is taken off the target's cosine, after `arc_margin`.");
}

OptionSpec LogitScale(const std::string& prefix) {
  return Number(prefix + "logit_scale", 1, kLeast, kMost,
                prefix.empty() ? "Multiplies the logits, after any margin and bias."
                               : "The teacher's `logit_scale`.");
}

OptionSpec Softcap(const std::string& prefix) {
  OptionSpec cap = Number(
      prefix + "softcap", 0, kLeast, kMost,
      prefix.empty() ? "A scaled logit z becomes c tanh(z / c)." : "The teacher's `softcap`.");
  cap.default_value = {};
  return cap;
}

OptionSpec Temperature(std::string summary) {
  return Number("temperature", 1, kLeast, kMost, std::move(summary));
}

float InverseTemperature(const BoundCall& call) {
  return static_cast<float>(1 / call.options.Number("temperature"));
}

void CheckMargins(const BoundCall& call, Violations& violations) {
  for (const char* name : {"arc_margin", "cos_margin"}) {
    if (call.options.Flag("normalize") || call.options.Number(name) == 0) continue;
    violations.push_back(BadOption(name, FormatValue(call.options.Number(name)),
                                   "0 without 'normalize', since only then are the logits cosines",
                                   "pass normalize=True."));
  }
}

void AdviseOnHead(const std::vector<Operand>& operands, Violation& violation) {
  AdviseOnTransposedWeight("input", "linear_weight", operands, violation);
  const Operand* weight = FindNamed(operands, "weight");
  if (FindNamed(operands, "linear_weight") == nullptr && weight != nullptr &&
      weight->shape.size() == 2) {
    violation.fix = "pass the head's matrix as 'linear_weight'; 'weight' scales each class's loss.";
  }
}

}  // namespace lossd::server
