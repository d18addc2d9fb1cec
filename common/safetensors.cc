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

// Where a tensor's bytes are.
struct Range {
  auto operator<=>(const Range&) const = default;

  int64_t begin = 0;
  int64_t end = 0;
  std::string name;
};

Result<Range> AddEntry(const std::string& name, const json& entry, const SharedBytes& data,
                       SafetensorsFile& file) {
  const auto shape = Sizes(entry, "shape");
  const auto offsets = Sizes(entry, "data_offsets");
  const auto type = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || type == entry.end() || !type->is_string()) {
    return MalformedSafetensors(Quote(name) + " lacks a dtype, a shape or two data_offsets");
  }
  const Range range = {offsets->front(), offsets->back(), name};
  const int64_t size = range.end - range.begin;
  const auto type_name = type->get<std::string>();
  const auto* found = std::find(kTypeNames.begin() + 1, kTypeNames.end(), type_name);
  const auto dtype = static_cast<DType>(found - kTypeNames.begin());
  const bool is_known = found != kTypeNames.end();
  if (is_known && size != ByteCount(dtype, *shape)) {
    return MalformedSafetensors(absl::StrCat(Quote(name), " is ", Clip(FormatType(dtype, *shape)),
                                             ", but has ", size, " bytes"));
  }
  if (size < 0) return MalformedSafetensors(Quote(name) + " ends before it begins");
  if (range.end > std::ssize(data.bytes))
    return MalformedSafetensors("it ends inside " + Quote(name));
  if (is_known) {
    file.tensors[name] = {dtype, *shape, data.bytes.subspan(range.begin, size), data.owner};
  } else {
    file.foreign[name] = type_name;
  }
  return range;
}

// Else a damaged header could give one tensor another's values.
Status CheckTiling(std::vector<Range> ranges, int64_t size) {
  std::ranges::sort(ranges);
  const Range* last = nullptr;
  int64_t covered = 0;
  for (const Range& range : ranges) {
    if (range.begin < covered)
      return MalformedSafetensors(Quote(last->name) + " and " + Quote(range.name) + " overlap");
    if (range.begin > covered)
      return MalformedSafetensors("there is a gap before " + Quote(range.name));
    covered = range.end;
    last = &range;
  }
  if (covered == size) return Ok{};
  return MalformedSafetensors(absl::StrCat("its last ", size - covered, " bytes are no tensor's"));
}

}  // namespace

Violation SafetensorsFile::Refusal(const std::string& name) const {
  return {.reason = reason::kMalformedTensor,
          .message = Quote(name) + " has dtype " + Quote(foreign.at(name)) + ", which lossd lacks.",
          .fix = "choose other tensors, as in FILE:KEY; or save this one in bfloat16."};
}

Result<SafetensorsFile> ParseAnySafetensors(const SharedBytes& file) {
  const std::string_view text(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  if (text.starts_with("version https://git-lfs"))
    return MalformedSafetensors("it is only a pointer, which `git lfs pull` replaces");
  uint64_t length = 0;
  if (text.size() < sizeof(length)) return MalformedSafetensors("it is too short for a header");
  std::memcpy(&length, text.data(), sizeof(length));
  if (length > text.size() - sizeof(length) || length > kMaxHeaderBytes) {
    return MalformedSafetensors("it does not start with the length of a header");
  }
  const json header =
      json::parse(text.substr(sizeof(length), length), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return MalformedSafetensors("its header is not a JSON object");
  const SharedBytes data = {file.bytes.subspan(sizeof(length) + length), file.owner};
  SafetensorsFile parsed;
  std::vector<Range> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == kSafetensorsMetadata) continue;
    LOSSD_ASSIGN_OR_RETURN(ranges.emplace_back(), AddEntry(name, entry, data, parsed));
  }
  LOSSD_RETURN_IF_ERROR(CheckTiling(std::move(ranges), std::ssize(data.bytes)));
  return parsed;
}

Result<TensorMap> ParseSafetensors(const SharedBytes& file) {
  LOSSD_ASSIGN_OR_RETURN(SafetensorsFile parsed, ParseAnySafetensors(file));
  if (!parsed.foreign.empty()) return parsed.Refusal(parsed.foreign.begin()->first);
  return std::move(parsed.tensors);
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
