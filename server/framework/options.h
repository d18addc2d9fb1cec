#ifndef LOSSD_SERVER_FRAMEWORK_OPTIONS_H_
#define LOSSD_SERVER_FRAMEWORK_OPTIONS_H_

#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "lossd/error.h"
#include "lossd/types.h"

namespace lossd::server {

using Violations = std::vector<Violation>;

struct OptionSpec {
  enum class Type : uint8_t { kFlag, kInteger, kNumber, kChoice, kRefused };

  // In words, such as "a number from 0 to 1".
  std::string Accepts() const;

  std::string name;
  Type type = Type::kFlag;
  Value default_value;
  std::string summary;  // For a refused option, the fix.
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  std::vector<std::string> choices;
};

OptionSpec Flag(std::string name, std::string summary);
OptionSpec Integer(std::string name, Value default_value, std::string summary);
OptionSpec Number(std::string name, double default_value, double lowest, double highest,
                  std::string summary);
OptionSpec Choice(std::string name, std::string default_value, std::vector<std::string> choices,
                  std::string summary);
// An option of PyTorch's that lossd takes only as None.
OptionSpec Refused(std::string name, std::string fix);

// A value of the right type for every declared option.
class BoundOptions {
 public:
  // Adds a violation for each unknown or bad option, which then has its default.
  static BoundOptions Bind(const std::vector<OptionSpec>& specs, const Options& given,
                           Violations& violations);

  // False for an option whose default is None, and that was not given.
  bool Has(std::string_view name) const { return Get(name).index() != 0; }
  bool Flag(std::string_view name) const { return std::get<bool>(Get(name)); }
  int64_t Integer(std::string_view name) const { return std::get<int64_t>(Get(name)); }
  double Number(std::string_view name) const { return std::get<double>(Get(name)); }
  const std::string& Choice(std::string_view name) const {
    return std::get<std::string>(Get(name));
  }

  void Set(const std::string& name, int64_t integer) { values_.at(name) = integer; }

  const Options& values() const { return values_; }

 private:
  const Value& Get(std::string_view name) const { return values_.find(name)->second; }

  Options values_;
};

// "'name' is `actual`, but must be `expected`."
Violation BadOption(const std::string& name, const std::string& actual, const std::string& expected,
                    const std::string& fix);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_FRAMEWORK_OPTIONS_H_
