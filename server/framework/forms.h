#ifndef LOSSD_SERVER_FRAMEWORK_FORMS_H_
#define LOSSD_SERVER_FRAMEWORK_FORMS_H_

#include <vector>

#include "server/framework/op.h"

namespace lossd::server {

struct FormMatch {
  const Form* form = nullptr;
  Violations violations;  // Empty if the operands fit `form`.
};

// Finds the form that `operands` fit, or miss by least. Names that no form has are passed over.
FormMatch MatchForm(const Op& op, const std::vector<Operand>& operands);

// For an Op's `advise`. If a linear layer's weight fits its input only when transposed, that is the
// fix of every mismatch that the weight is part of.
void AdviseOnTransposedWeight(const std::string& input, const std::string& weight,
                              const std::vector<Operand>& operands, Violation& violation);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_FORMS_H_
