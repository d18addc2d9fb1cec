// The pieces that messages are made of.

#ifndef LOSSD_COMMON_TEXT_H_
#define LOSSD_COMMON_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lossd/types.h"

namespace lossd {

// Makes someone else's text safe to echo: cut in the middle, between characters, to about `limit`
// bytes, with control characters and whatever is not UTF-8 replaced.
std::string Clip(std::string_view text, size_t limit = 64);

// 'name', clipped.
std::string Quote(std::string_view name);

// "a", "a and b", "a, b and c". Past eight items, the rest are counted.
std::string JoinWords(const std::vector<std::string>& words, std::string_view last = "and");
std::string JoinQuoted(const std::vector<std::string>& names, std::string_view last = "and");

// The candidate that `name` is probably a misspelling of.
std::optional<std::string> Nearest(std::string_view name, const std::vector<std::string>& known);

// A fix for an unknown name: "did you mean 'x'?", or the names that there are.
std::string SuggestName(std::string_view name, const std::vector<std::string>& known);

// As Python would write it.
std::string FormatValue(const Value& value);

// Such as "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// Reads "1024", "256MiB" or "1.5 GB", in any case; also Kubernetes' "256Mi" and "1G".
std::optional<int64_t> ParseBytes(std::string_view text);

// Where the element at a row-major `index` is.
std::vector<int64_t> PositionOf(int64_t index, const Shape& shape);

}  // namespace lossd

#endif  // LOSSD_COMMON_TEXT_H_
