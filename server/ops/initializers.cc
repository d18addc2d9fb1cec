#include "server/ops/initializers.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/framework/op.h"
#include "server/ops/lookup.h"

namespace lossd::server {
namespace {

using kernels::Distribution;

// So that a range or a scaled sample is still a finite float32.
constexpr double kLargest = 1e37;

struct Kind {
  std::string name;
  std::vector<OptionSpec> options;
};

std::vector<Kind> Kinds() {
  const auto number = [](const char* name, double default_value) {
    return Number(name, default_value, -kLargest, kLargest, "");
  };
  return {{"zeros", {}},
          {"ones", {}},
          {"constant", {number("value", 0)}},
          {"uniform", {number("low", 0), number("high", 1)}},
          {"normal", {number("mean", 0), Number("std", 1, 0, kLargest, "")}}};
}

kernels::Generate Generator(const std::string& kind, const BoundOptions& options) {
  const auto get = [&](const char* name) { return static_cast<float>(options.Number(name)); };
  if (kind == "normal") {
    return {.distribution = Distribution::kNormal, .shift = get("mean"), .scale = get("std")};
  }
  if (kind == "uniform") {
    return {.distribution = Distribution::kUniform,
            .shift = get("low"),
            .scale = get("high") - get("low")};
  }
  return {.shift = kind == "ones" ? 1.0F : get("value")};
}

}  // namespace

Result<FillKernels> BindInitializer(const Initializer& initializer, DType dtype,
                                    const Shape& shape) {
  const std::string name = initializer.name.empty() ? "zeros" : initializer.name;
  const std::vector<Kind> kinds = Kinds();
  const Kind* kind = FindNamed(kinds, name);
  if (kind == nullptr) {
    const std::vector<std::string> names = NamesIn(kinds);
    return BadOption("init", Quote(name), JoinQuoted(names, "or"), SuggestName(name, names));
  }
  Violations violations;
  std::vector<OptionSpec> specs = kind->options;
  specs.push_back(Integer("padding_idx", {}, ""));
  const auto options = BoundOptions::Bind(specs, initializer.options, violations);
  const int64_t rows = shape.empty() ? 0 : shape[0];
  CheckPaddingRow(options, rows, violations);
  if (name == "uniform" && violations.empty() && options.Number("high") < options.Number("low")) {
    violations.push_back(BadOption("high", FormatValue(options.Number("high")),
                                   "at least 'low', " + FormatValue(options.Number("low")),
                                   "swap 'low' and 'high'."));
  }
  if (name != "zeros" && (!IsFloat(dtype) || dtype == DType::kFloat64)) {
    const std::string actual(DTypeName(dtype));
    violations.push_back(
        {.reason = reason::kDTypeMismatch,
         .arguments = {"dtype"},
         .message = absl::StrCat("init ", Quote(name), " cannot make ", actual, "."),
         .expected = "float32, bfloat16 or float16",
         .actual = actual,
         .fix = "use float32, bfloat16 or float16, or put the values."});
  }
  if (!violations.empty()) return Error{std::move(violations)};

  return FillKernels(
      [=, seed = initializer.seed](std::byte* address, RowRange own) -> std::vector<Kernel> {
        const int64_t width = RowsOf(shape).width;
        const int size = ElementSize(dtype);
        if (name == "zeros") return {kernels::Fill{address, own.count * width, size, 0}};
        if (own.count == 0) return {};
        kernels::Generate generate = Generator(name, options);
        generate.out = {address, dtype};
        generate.first = own.first * width;
        generate.count = own.count * width;
        generate.seed = seed;
        const int64_t padding = PaddingRow(options, rows) - own.first;
        if (padding < 0 || padding >= own.count) return {generate};
        return {generate, kernels::Fill{address + padding * width * size, width, size, 0}};
      });
}

}  // namespace lossd::server
