#include "common/npy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// By the number of the type.
constexpr std::array<std::string_view, 14> kTypeCodes = {"",   "f4", "",   "f2", "f8", "i8", "i4",
                                                         "i2", "i1", "u8", "u4", "u2", "u1", "b1"};

struct Header {
  DType dtype = {};
  Shape shape;
  bool big_endian = false;
  bool fortran_order = false;
};

Violation MalformedNpy(const std::string& why, const std::string& fix = "") {
  return {.reason = reason::kMalformedTensor, .message = "bad .npy file: " + why + ".", .fix = fix};
}

// The text between `opening` and `closing` that follows "key:" in a header without spaces.
std::optional<std::string> Field(const std::string& header, const std::string& key,
                                 const std::string& opening, const char* closing) {
  const std::string start = absl::StrCat("'", key, "':", opening);
  const size_t found = header.find(start);
  if (found == std::string::npos) return std::nullopt;
  const size_t begin = found + start.size();
  const size_t end = header.find_first_of(closing, begin);
  if (end == std::string::npos) return std::nullopt;
  return header.substr(begin, end - begin);
}

Result<Header> ParseHeader(std::string text) {
  std::erase_if(text, absl::ascii_isspace);
  std::replace(text.begin(), text.end(), '"', '\'');
  const auto descr = Field(text, "descr", "'", "'");
  const auto order = Field(text, "fortran_order", "", ",}");
  const auto shape = Field(text, "shape", "(", ")");
  if (!descr || descr->size() < 2 || !shape || (order != "True" && order != "False")) {
    return MalformedNpy("its header lacks a plain 'descr', 'fortran_order' or 'shape'");
  }
  const auto* code = std::find(kTypeCodes.begin(), kTypeCodes.end(), descr->substr(1));
  if (code == kTypeCodes.end()) {
    return MalformedNpy("its elements are " + Quote(*descr) + ", which lossd lacks",
                        "save floats, integers or bools; for bfloat16, use .safetensors.");
  }
  Header header = {.dtype = static_cast<DType>(code - kTypeCodes.begin()),
                   .big_endian = descr->front() == '>',
                   .fortran_order = order == "True"};
  for (absl::string_view size : absl::StrSplit(*shape, ',', absl::SkipEmpty())) {
    absl::ConsumeSuffix(&size, "L");  // Python 2 wrote it.
    if (!absl::SimpleAtoi(size, &header.shape.emplace_back()) || header.shape.back() < 0) {
      return MalformedNpy("its shape is " + Quote(*shape));
    }
  }
  return header;
}

// Copies into row-major order and little-endian elements.
Tensor Normalize(const Header& header, ByteSpan data) {
  const Shape& shape = header.shape;
  const int64_t width = ElementSize(header.dtype);
  auto copy = std::make_shared<std::vector<std::byte>>(data.size());
  Shape strides(shape.size(), 1);  // Of Fortran order.
  for (size_t axis = 1; axis < shape.size() && !data.empty(); ++axis) {
    strides[axis] = strides[axis - 1] * shape[axis - 1];
  }
  for (int64_t i = 0; i < std::ssize(data) / width; ++i) {
    int64_t source = header.fortran_order ? 0 : i;
    int64_t rest = i;
    for (size_t axis = shape.size(); header.fortran_order && axis-- > 0; rest /= shape[axis]) {
      source += rest % shape[axis] * strides[axis];
    }
    std::byte* const element = copy->data() + i * width;
    std::memcpy(element, data.data() + source * width, width);
    if (header.big_endian) std::reverse(element, element + width);
  }
  return {header.dtype, shape, *copy, copy};
}

}  // namespace

bool LooksLikeNpy(ByteSpan file) {
  return file.size() >= kMagic.size() &&
         std::memcmp(file.data(), kMagic.data(), kMagic.size()) == 0;
}

Result<Tensor> ParseNpy(const SharedBytes& file) {
  if (!LooksLikeNpy(file.bytes) || file.bytes.size() < 12) return MalformedNpy("it has no header");
  const int version = std::to_integer<int>(file.bytes[6]);
  if (version < 1 || version > 3) return MalformedNpy(absl::StrCat("its version is ", version));
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, file.bytes.data() + 8, length_bytes);
  const ByteSpan rest = file.bytes.subspan(8 + length_bytes);
  if (length > rest.size()) return MalformedNpy("it ends inside its header");
  LOSSD_ASSIGN_OR_RETURN(const Header header,
                         ParseHeader({reinterpret_cast<const char*>(rest.data()), length}));
  const ByteSpan data = rest.subspan(length);
  if (std::ssize(data) != ByteCount(header.dtype, header.shape)) {
    return MalformedNpy(absl::StrCat("it declares ", Clip(FormatType(header.dtype, header.shape)),
                                     ", but has ", data.size(), " bytes of data"));
  }
  if (header.big_endian || header.fortran_order) return Normalize(header, data);
  return Tensor{header.dtype, header.shape, data, file.owner};
}

Status WriteNpy(const std::string& path, const Tensor& tensor) {
  const std::string code(kTypeCodes.at(static_cast<size_t>(tensor.dtype)));
  if (code.empty()) {
    return Violation{.reason = reason::kDTypeMismatch,
                     .message = "a .npy file cannot hold bfloat16.",
                     .fix = "write a .safetensors file."};
  }
  std::string header =
      absl::StrCat("{'descr': '<", code, "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "", "), }");
  // The data starts at a multiple of 64, after the 10 bytes of the preamble and a newline.
  header.resize((10 + header.size() + 1 + 63) / 64 * 64 - 10, ' ');
  header.back() = '\n';
  std::string preamble(kMagic);
  preamble +=
      {1, 0, static_cast<char>(header.size() & 0xff), static_cast<char>(header.size() >> 8)};
  return WriteFile(
      path, {std::as_bytes(std::span(preamble)), std::as_bytes(std::span(header)), tensor.bytes});
}

}  // namespace lossd
