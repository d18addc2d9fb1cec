#include "server/framework/forms.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/text.h"

namespace lossd::server {
namespace {

constexpr char kAnyAxes[] = "...";

// What each fault counts against a form. The less a user would have to change, the likelier it is
// that they meant that form: float labels of shape [N] are a wrong type, not a wrong shape.
constexpr int kTypeCost = 2;
constexpr int kSizeCost = 3;
constexpr int kPresenceCost = 3;
constexpr int kRankCost = 4;

using Symbols = std::vector<std::string>;

// The sizes that each symbol stands for in `shape`, if the rank fits.
std::optional<std::vector<Shape>> Apportion(const Symbols& symbols, const Shape& shape) {
  const int64_t runs = std::count(symbols.begin(), symbols.end(), kAnyAxes);
  const int64_t spare = std::ssize(shape) - (std::ssize(symbols) - runs);
  if (spare < 0 || (spare > 0 && runs == 0)) return std::nullopt;
  std::vector<Shape> parts;
  auto next = shape.begin();
  for (const std::string& symbol : symbols) {
    const int64_t axes = symbol == kAnyAxes ? spare : 1;
    parts.emplace_back(next, next + axes);
    next += axes;
  }
  return parts;
}

std::string Signature(const Form& form) {
  std::vector<std::string> required;
  for (const ArgumentSpec& spec : form) {
    if (!spec.optional) required.push_back(absl::StrCat(spec.name, " [", spec.dimensions, "]"));
  }
  return absl::StrCat("(", absl::StrJoin(required, ", "), ")");
}

// Holds one form against a call's operands.
class Matcher {
 public:
  Matcher(const Op& op, const Form& form, const std::vector<Operand>& operands) : op_(op) {
    for (const ArgumentSpec& spec : form) {
      if (const Operand* operand = FindNamed(operands, spec.name)) {
        CheckType(spec, *operand);
        CheckShape(spec, *operand);
      } else if (!spec.optional) {
        ReportMissing(spec);
      }
    }
    for (const Operand& operand : operands) {
      if (FindNamed(form, operand.name) == nullptr && !ShapesOf(operand.name).empty()) {
        ReportSurplus(form, operand);
      }
    }
  }

  int cost() const { return cost_; }
  Violations TakeViolations() { return std::move(violations_); }

 private:
  struct Binding {
    Shape sizes;
    const Operand* source;
  };

  void Report(int cost, Violation violation) {
    cost_ += cost;
    violations_.push_back(std::move(violation));
  }

  // Every way in which the op declares an argument.
  std::vector<std::string> ShapesOf(const std::string& name) const {
    std::vector<std::string> shapes;
    for (const Form& form : op_.forms) {
      const ArgumentSpec* spec = FindNamed(form, name);
      if (spec == nullptr) continue;
      const std::string shape = absl::StrCat("[", spec->dimensions, "]");
      if (std::count(shapes.begin(), shapes.end(), shape) == 0) shapes.push_back(shape);
    }
    return shapes;
  }

  void ReportMissing(const ArgumentSpec& spec) {
    const std::string expected =
        absl::StrCat(spec.is_float ? "floats" : "integers", " of shape [", spec.dimensions, "]");
    Report(kPresenceCost, {.reason = reason::kMissingArgument,
                           .arguments = {spec.name},
                           .message = Quote(spec.name) + " is missing.",
                           .expected = expected,
                           .fix = absl::StrCat("pass ", Quote(spec.name), ", as ", expected, ".")});
  }

  void ReportSurplus(const Form& form, const Operand& operand) {
    Report(kPresenceCost, {.reason = reason::kUnknownArgument,
                           .arguments = {operand.name},
                           .message = absl::StrCat(Quote(operand.name), " does not go with ",
                                                   Signature(form), "."),
                           .expected = Signature(form),
                           .actual = operand.name,
                           .fix = "leave " + Quote(operand.name) + " out."});
  }

  void CheckType(const ArgumentSpec& spec, const Operand& operand) {
    if (IsFloat(operand.dtype) == spec.is_float) return;
    const std::string expected = spec.is_float ? "a float type" : "an integer type";
    const std::string actual(DTypeName(operand.dtype));
    Report(kTypeCost, {.reason = reason::kDTypeMismatch,
                       .arguments = {spec.name},
                       .message = absl::StrCat(Quote(spec.name), " is ", actual, ", but needs ",
                                               expected, "."),
                       .expected = expected,
                       .actual = actual,
                       .fix = absl::StrCat("convert ", Quote(spec.name), " to ",
                                           spec.is_float ? "float32." : "int64.")});
  }

  // What a symbol must be, if that is known yet.
  std::optional<Binding> Lookup(const std::string& symbol) const {
    if (int64_t size = 0; absl::SimpleAtoi(symbol, &size)) return Binding{{size}, nullptr};
    const auto found = bindings_.find(symbol);
    return found != bindings_.end() ? std::optional(found->second) : std::nullopt;
  }

  void CheckBroadcast(const Operand& operand) {
    const std::optional<Binding> whole = Lookup(kAnyAxes);
    if (!whole) return;
    const auto fits = [](int64_t own, int64_t other) { return own == 1 || own == other; };
    const Shape& shape = operand.shape;
    if (std::mismatch(shape.rbegin(), shape.rend(), whole->sizes.rbegin(), whole->sizes.rend(),
                      fits)
            .first == shape.rend()) {
      return;
    }
    const std::string expected = "a shape that broadcasts to " + FormatShape(whole->sizes);
    Report(kSizeCost,
           {.reason = reason::kShapeMismatch,
            .arguments = {operand.name, whole->source->name},
            .message = absl::StrCat(Quote(operand.name), " has shape ", FormatShape(shape),
                                    ", but ", Quote(whole->source->name), " needs ", expected, "."),
            .expected = expected,
            .actual = FormatShape(shape),
            .fix = absl::StrCat("axes are matched from the last, so give ", Quote(operand.name),
                                " a size of 1 in each later axis over which it is the same.")});
  }

  void CheckShape(const ArgumentSpec& spec, const Operand& operand) {
    if (spec.dimensions == kBroadcast) return CheckBroadcast(operand);
    const Symbols symbols = absl::StrSplit(spec.dimensions, ',', absl::SkipEmpty());
    const std::optional<std::vector<Shape>> parts = Apportion(symbols, operand.shape);
    bool fits = parts.has_value();
    const Operand* other = nullptr;  // The first that this operand disagrees with.
    std::vector<std::string> expected;
    for (size_t i = 0; i < symbols.size(); ++i) {
      const std::optional<Binding> known = Lookup(symbols[i]);
      if (!known) {
        if (parts) bindings_[symbols[i]] = {(*parts)[i], &operand};
        expected.push_back(symbols[i]);
        continue;
      }
      for (const int64_t size : known->sizes) expected.push_back(absl::StrCat(size));
      if (parts && (*parts)[i] == known->sizes) continue;
      fits = false;
      if (other == nullptr) other = known->source;
    }
    if (fits) return;
    if (other == nullptr) return ReportRank(operand);
    ReportDisagreement(spec, operand, *other, expected);
  }

  void ReportRank(const Operand& operand) {
    const std::string expected = JoinWords(ShapesOf(operand.name), "or");
    Report(kRankCost,
           {.reason = reason::kShapeMismatch,
            .arguments = {operand.name},
            .message = absl::StrCat(Quote(operand.name), " has shape ", FormatShape(operand.shape),
                                    ", but must be ", expected, "."),
            .expected = expected,
            .actual = FormatShape(operand.shape),
            .fix = absl::StrCat("reshape ", Quote(operand.name), " to ", expected, ".")});
  }

  void ReportDisagreement(const ArgumentSpec& spec, const Operand& operand, const Operand& other,
                          std::vector<std::string> sizes) {
    const std::string expected = absl::StrCat("[", absl::StrJoin(sizes, ","), "]");
    Shape squeezed = operand.shape;
    std::erase(squeezed, 1);
    std::erase(sizes, "1");
    const bool differs_by_unit_axes = absl::StrJoin(squeezed, ",") == absl::StrJoin(sizes, ",");
    // An optional argument is the likelier culprit, so it comes first.
    Report(
        kSizeCost,
        {.reason = reason::kShapeMismatch,
         .arguments = {spec.optional ? operand.name : other.name,
                       spec.optional ? other.name : operand.name},
         .message = absl::StrCat(Quote(operand.name), " has shape ", FormatShape(operand.shape),
                                 ", but ", Quote(other.name), " of shape ",
                                 FormatShape(other.shape), " needs it to be ", expected, "."),
         .expected = expected,
         .actual = FormatShape(operand.shape),
         .fix = differs_by_unit_axes
                    ? absl::StrCat("squeeze or unsqueeze ", Quote(operand.name), " to ", expected,
                                   ": only axes of size 1 differ, and lossd does not broadcast.")
                    : absl::StrCat("give ", Quote(operand.name), " the shape ", expected,
                                   ", or change ", Quote(other.name), " to match.")});
  }

  const Op& op_;
  std::map<std::string, Binding> bindings_;
  Violations violations_;
  int cost_ = 0;
};

}  // namespace

FormMatch MatchForm(const Op& op, const std::vector<Operand>& operands) {
  FormMatch best;
  int least = 0;
  for (const Form& form : op.forms) {
    Matcher matcher(op, form, operands);
    if (best.form == nullptr || matcher.cost() < least) {
      least = matcher.cost();
      best = {&form, matcher.TakeViolations()};
    }
    if (least == 0) break;
  }
  if (op.advise != nullptr) {
    for (Violation& violation : best.violations) op.advise(operands, violation);
  }
  return best;
}

void AdviseOnTransposedWeight(const std::string& input, const std::string& weight,
                              const std::vector<Operand>& operands, Violation& violation) {
  const Operand* rows = FindNamed(operands, input);
  const Operand* matrix = FindNamed(operands, weight);
  if (violation.reason != reason::kShapeMismatch ||
      std::ranges::count(violation.arguments, weight) == 0)
    return;
  if (rows == nullptr || rows->shape.empty() || matrix->shape.size() != 2) return;
  if (matrix->shape[0] == rows->shape.back() && matrix->shape[1] != rows->shape.back()) {
    violation.fix =
        "transpose " + Quote(weight) + ": it has a row for each output, as in torch.nn.Linear.";
  }
}

}  // namespace lossd::server
