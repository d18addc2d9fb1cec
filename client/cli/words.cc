#include "client/cli/words.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/macros.h"
#include "common/npy.h"
#include "common/text.h"

namespace lossd::cli {
namespace {

template <class T>
Result<T> InFile(const std::string& path, Result<T> result) {
  if (result.ok()) return result;
  Error error = std::move(result).error();
  error.violations[0].message.insert(0, path + ": ");
  return error;
}

}  // namespace

Violation UsageError(const std::string& message, const std::string& fix) {
  return {.reason = reason::kInvalidOption, .message = message, .fix = fix};
}

std::optional<std::pair<std::string, std::string>> SplitAssignment(const std::string& word) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos || word.find('/') < equals) return std::nullopt;
  return std::pair(word.substr(0, equals), word.substr(equals + 1));
}

Value ParseValue(const std::string& text) {
  if (text == "None") return {};  // But "none" is a reduction.
  if (absl::EqualsIgnoreCase(text, "true")) return true;
  if (absl::EqualsIgnoreCase(text, "false")) return false;
  if (int64_t integer = 0; absl::SimpleAtoi(text, &integer)) return integer;
  if (double number = 0; absl::SimpleAtod(text, &number)) return number;
  return text;
}

Result<Shape> ParseShape(const std::string& text) {
  Shape shape;
  for (const auto size : absl::StrSplit(text, absl::ByAnyChar(",x[]()"), absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) {
      return UsageError(Quote(text) + " is not a shape.", "write it like 1000,64.");
    }
  }
  return shape;
}

Result<TensorMap> LoadSafetensors(const std::string& path) {
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  if (LooksLikeNpy(file.bytes)) {
    return UsageError(path + " is a .npy file, whose tensor has no name.",
                      "say which argument it is, as in input=" + path + ".");
  }
  return InFile(path, ParseSafetensors(file));
}

Result<Tensor> LoadTensor(const std::string& word) {
  const auto [path, key] = SplitKey(word);
  LOSSD_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  if (LooksLikeNpy(file.bytes) || path.ends_with(".npy")) {
    if (key) return UsageError(path + " is a .npy file, which has no keys.", "leave out the key.");
    return InFile(path, ParseNpy(file));
  }
  LOSSD_ASSIGN_OR_RETURN(const SafetensorsFile parsed, InFile(path, ParseAnySafetensors(file)));
  if (key && parsed.foreign.contains(*key))
    return InFile(path, Result<Tensor>(parsed.Refusal(*key)));
  if (!key && !parsed.foreign.empty())
    return InFile(path, Result<Tensor>(parsed.Refusal(parsed.foreign.begin()->first)));
  const TensorMap& tensors = parsed.tensors;
  if (!key && tensors.size() == 1) return tensors.begin()->second;
  if (key && tensors.contains(*key)) return tensors.at(*key);
  if (tensors.empty()) return UsageError(path + " holds no tensor.", "");
  std::vector<std::string> keys;
  for (const auto& [name, tensor] : tensors) keys.push_back(name);
  if (key) return UsageError(path + " has no tensor " + Quote(*key) + ".", SuggestName(*key, keys));
  return UsageError(path + " holds " + JoinQuoted(keys) + ".", "pick one, as " + path + ":KEY.");
}

Status CheckOutputPath(const std::string& path, size_t count) {
  if (path.ends_with(".safetensors") || (path.ends_with(".npy") && count == 1)) return Ok{};
  if (path.ends_with(".npy")) {
    return UsageError("a .npy file holds exactly one tensor.", "write a .safetensors file.");
  }
  return UsageError("cannot tell the format of " + path + ".", "end it in .safetensors or .npy.");
}

Status SaveTensors(const std::string& path, const TensorMap& tensors) {
  LOSSD_RETURN_IF_ERROR(CheckOutputPath(path, tensors.size()));
  if (path.ends_with(".npy")) return WriteNpy(path, tensors.begin()->second);
  return WriteSafetensors(path, tensors);
}

}  // namespace lossd::cli
