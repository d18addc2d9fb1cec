#include "common/text.h"

#include <utf8_validity.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace lossd {
namespace {

bool ContinuesCharacter(char byte) { return (static_cast<unsigned char>(byte) & 0xc0) == 0x80; }

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string Clip(std::string_view text, size_t limit) {
  std::string clipped;
  if (text.size() <= limit) {
    clipped = text;
  } else {
    size_t head = (limit - 3) / 2;
    size_t tail = text.size() - head;
    while (head > 0 && ContinuesCharacter(text[head])) --head;
    while (tail < text.size() && ContinuesCharacter(text[tail])) ++tail;
    clipped.append(text.substr(0, head)).append("...").append(text.substr(tail));
  }
  std::replace_if(clipped.begin(), clipped.end(), absl::ascii_iscntrl, '?');
  // Protobuf's strings must be UTF-8, which a file's name need not be.
  for (size_t valid = 0; valid < clipped.size();) {
    valid += utf8_range::SpanStructurallyValid(std::string_view(clipped).substr(valid));
    if (valid < clipped.size()) clipped[valid] = '?';
  }
  return clipped;
}

std::string Quote(std::string_view name) { return absl::StrCat("'", Clip(name), "'"); }

std::string JoinWords(const std::vector<std::string>& words, std::string_view last) {
  constexpr size_t kMost = 8;
  const size_t count = std::min(words.size(), kMost + 1);
  std::string text;
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) text += i + 1 < count ? ", " : absl::StrCat(" ", std::string(last), " ");
    text += i < kMost || words.size() == count ? words[i] : absl::StrCat(words.size() - i, " more");
  }
  return text;
}

std::string JoinQuoted(const std::vector<std::string>& names, std::string_view last) {
  std::vector<std::string> quoted(names.size());
  std::transform(names.begin(), names.end(), quoted.begin(), Quote);
  return JoinWords(quoted, last);
}

std::optional<std::string> Nearest(std::string_view name, const std::vector<std::string>& known) {
  const std::string wanted = absl::AsciiStrToLower(Clip(name));
  std::optional<std::string> nearest;
  size_t least = std::min(std::max<size_t>(2, wanted.size() / 3) + 1, wanted.size());
  for (const std::string& candidate : known) {
    const size_t distance = EditDistance(wanted, absl::AsciiStrToLower(Clip(candidate)));
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

std::string SuggestName(std::string_view name, const std::vector<std::string>& known) {
  if (const auto nearest = Nearest(name, known)) return "did you mean " + Quote(*nearest) + "?";
  return known.empty() ? "leave it out." : "use " + JoinQuoted(known, "or") + ".";
}

std::string FormatValue(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* integer = std::get_if<int64_t>(&value)) return absl::StrCat(*integer);
  if (const auto* text = std::get_if<std::string>(&value)) return Quote(*text);
  if (const auto* number = std::get_if<double>(&value)) {
    std::array<char, 32> digits;
    const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), *number).ptr);
    return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
  }
  return "None";
}

std::string FormatBytes(int64_t bytes) {
  auto size = static_cast<double>(bytes);
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    size /= 1024;
    if (size < 1024) return absl::StrFormat("%.1f %s", size, unit);
  }
  return absl::StrFormat("%.1f TiB", size / 1024);
}

std::optional<int64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(std::string(text));
  absl::string_view rest = absl::StripAsciiWhitespace(lower);
  absl::ConsumeSuffix(&rest, "b");
  const bool binary = absl::ConsumeSuffix(&rest, "i");
  const size_t power = rest.empty() ? 0 : std::string_view(" kmgt").find(rest.back());
  const bool has_prefix = power != std::string_view::npos && power > 0;
  if (has_prefix) rest.remove_suffix(1);
  double size = 0;
  if ((binary && !has_prefix) || !absl::SimpleAtod(rest, &size)) return std::nullopt;
  if (has_prefix) size *= std::pow(binary ? 1024.0 : 1000.0, power);
  if (std::isnan(size) || size < 0 || size >= static_cast<double>(kTooLarge)) return std::nullopt;
  return static_cast<int64_t>(size);
}

std::vector<int64_t> PositionOf(int64_t index, const Shape& shape) {
  std::vector<int64_t> position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis])
    position[axis] = index % shape[axis];
  return position;
}

}  // namespace lossd
