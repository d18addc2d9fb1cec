// What a head does to its logits, and the options that say so.

#ifndef LOSSD_SERVER_OPS_HEAD_OPTIONS_H_
#define LOSSD_SERVER_OPS_HEAD_OPTIONS_H_

#include <optional>
#include <string>
#include <vector>

#include "server/framework/op.h"

namespace lossd::server {

// One head of a call. Its logits are the product, then the margin, the bias and the shape.
struct Head {
  bool IsShaped() const { return margin || !shape.IsPlain(); }

  // Its arguments: [...,H], [C,H], and an optional [C].
  std::string input;
  std::string weight;
  std::string bias;
  bool normalizes = false;
  std::optional<kernels::Margin> margin;
  kernels::LogitShape shape;
};

// These read whichever of the options below their op has.
Head HeadOf(const BoundCall& call);
Head TeacherOf(const BoundCall& call);

OptionSpec Normalize();
OptionSpec ArcMargin();
OptionSpec CosMargin();
// The teacher's have the prefix "teacher_".
OptionSpec LogitScale(const std::string& prefix = "");
OptionSpec Softcap(const std::string& prefix = "");

OptionSpec Temperature(std::string summary);
float InverseTemperature(const BoundCall& call);

void CheckMargins(const BoundCall& call, Violations& violations);

// For an op of one head.
void AdviseOnHead(const std::vector<Operand>& operands, Violation& violation);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_OPS_HEAD_OPTIONS_H_
