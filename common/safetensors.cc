#include "common/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd {
namespace {

using nlohmann::json;

// By the number of the type.
constexpr std::array<std::string_view, 14> kTypeNames = {
    "", "F32", "BF16", "F16", "F64", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"};

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

Violation MalformedSafetensors(const std::string& why) {
  return {.reason = reason::kMalformedTensor, .message = "bad safetensors file: " + why + "."};
}

std::optional<std::vector<int64_t>> Sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() >= kTooLarge) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Result<Tensor> ParseEntry(const std::string& name, const json& entry, const SharedBytes& data) {
  const auto shape = Sizes(entry, "shape");
  const auto offsets = Sizes(entry, "data_offsets");
  const auto type = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || type == entry.end() || !type->is_string()) {
    return MalformedSafetensors(Quote(name) + " lacks a dtype, a shape or two data_offsets");
  }
  const auto type_name = type->get<std::string>();
  const auto* found = std::find(kTypeNames.begin() + 1, kTypeNames.end(), type_name);
  if (found == kTypeNames.end()) {
    return MalformedSafetensors(Quote(name) + " has dtype " + Quote(type_name) +
                                ", which lossd lacks");
  }
  const auto dtype = static_cast<DType>(found - kTypeNames.begin());
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (end - begin != ByteCount(dtype, *shape)) {
    return MalformedSafetensors(absl::StrCat(Quote(name), " is ", Clip(FormatType(dtype, *shape)),
                                             ", but has ", end - begin, " bytes"));
  }
  if (end > std::ssize(data.bytes)) return MalformedSafetensors("it ends inside " + Quote(name));
  return Tensor{dtype, *shape, data.bytes.subspan(begin, end - begin), data.owner};
}

}  // namespace

Result<TensorMap> ParseSafetensors(const SharedBytes& file) {
  uint64_t length = 0;
  if (file.bytes.size() < sizeof(length))
    return MalformedSafetensors("it is too short for a header");
  std::memcpy(&length, file.bytes.data(), sizeof(length));
  const ByteSpan rest = file.bytes.subspan(sizeof(length));
  if (length > rest.size() || length > kMaxHeaderBytes) {
    return MalformedSafetensors("it does not start with the length of a header");
  }
  const auto* text = reinterpret_cast<const char*>(rest.data());
  const json header = json::parse(text, text + length, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return MalformedSafetensors("its header is not a JSON object");
  const SharedBytes data = {rest.subspan(length), file.owner};
  TensorMap tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == kSafetensorsMetadata) continue;
    LOSSD_ASSIGN_OR_RETURN(tensors[name], ParseEntry(name, entry, data));
  }
  return tensors;
}

Result<SafetensorsLayout> LayOutSafetensors(const TensorMap& tensors) {
  if (tensors.contains(kSafetensorsMetadata)) {
    return Violation{.reason = reason::kInvalidValue,
                     .message = "safetensors keeps the name '__metadata__' for itself.",
                     .fix = "use another name, or a .npy file."};
  }
  json header = json::object();
  SafetensorsLayout layout;
  int64_t offset = 0;
  // Widest types first, so that every tensor is aligned.
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (ElementSize(tensor.dtype) != width) continue;
      const int64_t end = offset + ByteCount(tensor.dtype, tensor.shape);
      header[name] = {{"dtype", kTypeNames.at(static_cast<size_t>(tensor.dtype))},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, end}}};
      offset = end;
      layout.order.push_back(name);
    }
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  if (length > kMaxHeaderBytes) {
    return Violation{
        .reason = reason::kLimitExceeded,
        .message = absl::StrCat(tensors.size(), " tensors are too many for safetensors."),
        .fix = "keep fewer, or give them shorter names."};
  }
  layout.header = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
  return layout;
}

Status WriteSafetensors(const std::string& path, const TensorMap& tensors) {
  LOSSD_ASSIGN_OR_RETURN(const SafetensorsLayout layout, LayOutSafetensors(tensors));
  std::vector<ByteSpan> pieces = {std::as_bytes(std::span(layout.header))};
  for (const std::string& name : layout.order) pieces.push_back(tensors.at(name).bytes);
  return WriteFile(path, pieces);
}

}  // namespace lossd
