// What the words of a command line stand for.

#ifndef LOSSD_CLIENT_CLI_WORDS_H_
#define LOSSD_CLIENT_CLI_WORDS_H_

#include <optional>
#include <string>
#include <utility>

#include "common/safetensors.h"
#include "lossd/types.h"

namespace lossd::cli {

Violation UsageError(const std::string& message, const std::string& fix);

// Splits NAME=VALUE.
std::optional<std::pair<std::string, std::string>> SplitAssignment(const std::string& word);

// None, true, false, an integer, a number, or else a string.
Value ParseValue(const std::string& text);

// "1000,64" or "1000x64".
Result<Shape> ParseShape(const std::string& text);

// The tensor in FILE.npy, in FILE.safetensors:KEY, or in a FILE.safetensors that has just one. A
// file's contents say which format it is.
Result<Tensor> LoadTensor(const std::string& word);
Result<TensorMap> LoadSafetensors(const std::string& path);

// Fails unless SaveTensors could tell the format from `path`, and fit `count` tensors in it.
Status CheckOutputPath(const std::string& path, size_t count);
Status SaveTensors(const std::string& path, const TensorMap& tensors);

}  // namespace lossd::cli

#endif  // LOSSD_CLIENT_CLI_WORDS_H_
