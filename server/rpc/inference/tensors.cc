#include "server/rpc/inference/tensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "common/text.h"
#include "proto/convert.h"
#include "server/engine/tensor_checks.h"
#include "server/rpc/encode.h"

namespace lossd::server {
namespace {

using Input = inference::ModelInferRequest::InferInputTensor;

// By the number of the type.
constexpr std::array<std::string_view, 14> kDatatypes = {
    "",      "FP32", "BF16",   "FP16",   "FP64",   "INT64", "INT32",
    "INT16", "INT8", "UINT64", "UINT32", "UINT16", "UINT8", "BOOL"};

template <class Field>
Result<ByteSpan> Borrow(const Input& input, const Field& values, const char* field) {
  const int64_t count = ElementCount(ToVector(input.shape()));
  // The engine says better what is wrong with a shape that is too large.
  if (values.size() != count && count < kTooLarge) {
    return Malformed(
        input.name(),
        absl::StrCat("has ", values.size(), " values in ", field, ", but its shape needs ", count),
        absl::StrCat("send each element once, in ", field, " or raw_input_contents."));
  }
  return std::as_bytes(std::span(values.data(), values.size()));
}

template <class T, class Field>
Result<ByteSpan> Narrow(const Input& input, const Field& values, const char* field,
                        std::string& storage) {
  LOSSD_RETURN_IF_ERROR(Borrow(input, values, field));
  for (const auto value : values) {
    if (!std::in_range<T>(value)) {
      return Malformed(input.name(),
                       absl::StrCat("holds ", value, ", which does not fit ", input.datatype()),
                       "give it a wider datatype.");
    }
    const auto narrow = static_cast<T>(value);
    storage.append(reinterpret_cast<const char*>(&narrow), sizeof(narrow));
  }
  return std::as_bytes(std::span(storage));
}

Result<ByteSpan> ContentsOf(const Input& input, DType dtype, std::string& storage) {
  const inference::InferTensorContents& contents = input.contents();
  switch (dtype) {
    case DType::kFloat32:
      return Borrow(input, contents.fp32_contents(), "fp32_contents");
    case DType::kFloat64:
      return Borrow(input, contents.fp64_contents(), "fp64_contents");
    case DType::kInt64:
      return Borrow(input, contents.int64_contents(), "int64_contents");
    case DType::kInt32:
      return Borrow(input, contents.int_contents(), "int_contents");
    case DType::kInt16:
      return Narrow<int16_t>(input, contents.int_contents(), "int_contents", storage);
    case DType::kInt8:
      return Narrow<int8_t>(input, contents.int_contents(), "int_contents", storage);
    case DType::kUint64:
      return Borrow(input, contents.uint64_contents(), "uint64_contents");
    case DType::kUint32:
      return Borrow(input, contents.uint_contents(), "uint_contents");
    case DType::kUint16:
      return Narrow<uint16_t>(input, contents.uint_contents(), "uint_contents", storage);
    case DType::kUint8:
      return Narrow<uint8_t>(input, contents.uint_contents(), "uint_contents", storage);
    case DType::kBool:
      return Borrow(input, contents.bool_contents(), "bool_contents");
    default:
      return Malformed(input.name(),
                       "is " + input.datatype() + ", which has no field in 'contents'",
                       "send every input in raw_input_contents.");
  }
}

}  // namespace

std::string_view DatatypeOf(DType dtype) { return kDatatypes.at(static_cast<size_t>(dtype)); }

Result<InlineTensor> DecodeInput(const Input& input, const std::string* raw, std::string& storage) {
  const auto* const found = std::find(kDatatypes.begin() + 1, kDatatypes.end(), input.datatype());
  if (found == kDatatypes.end()) {
    return Malformed(input.name(),
                     "has the datatype " + Quote(input.datatype()) + ", which lossd lacks",
                     SuggestName(input.datatype(), {kDatatypes.begin() + 1, kDatatypes.end()}));
  }
  InlineTensor tensor = {static_cast<DType>(found - kDatatypes.begin()), ToVector(input.shape())};
  if (raw == nullptr) {
    LOSSD_ASSIGN_OR_RETURN(tensor.bytes, ContentsOf(input, tensor.dtype, storage));
  } else if (input.contents().ByteSizeLong() > 0) {
    return Malformed(input.name(), "has 'contents' beside raw_input_contents",
                     "send all the inputs in one way.");
  } else {
    tensor.bytes = std::as_bytes(std::span(*raw));
  }
  return tensor;
}

Status AddOutput(const std::string& name, const DeviceTensor& tensor,
                 inference::ModelInferResponse& response) {
  auto& output = *response.add_outputs();
  output.set_name(name);
  output.set_datatype(std::string(DatatypeOf(tensor.dtype)));
  Assign(output.mutable_shape(), tensor.shape);
  return CopyBytes(tensor.memory, *response.add_raw_output_contents());
}

}  // namespace lossd::server
