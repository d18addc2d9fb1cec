#include "server/rpc/parse.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "common/macros.h"
#include "lossd/v1/compute.pb.h"
#include "server/engine/tensor_checks.h"

namespace lossd::server {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::io::CodedInputStream;
using MessageType = google::protobuf::Descriptor;
using Wire = google::protobuf::internal::WireFormatLite;

// No list of a good request is longer. The engine refuses shorter ones that are still too long.
constexpr size_t kLongestList = 4096;
constexpr size_t kMostParts = 1 << 18;

Violation Unreadable(const MessageType& type) {
  return {.reason = reason::kMalformedTensor,
          .message = absl::StrCat("the message is not a ", type.name(), "."),
          .fix = "send it as proto/lossd/v1 defines it."};
}

Violation TooLong(const FieldDescriptor& list, size_t length) {
  size_t limit = kLongestList;
  if (list.containing_type() == v1::ComputeRequest::descriptor()) limit = kMaxCalls;
  if (list.containing_type() == v1::Call::descriptor()) limit = kMaxListLength;
  return TooMany(std::string(list.name()), "entries", length, limit, "send several requests.");
}

// Adds the fields of one message to `parts`, and those of the messages in it.
Status CountParts(CodedInputStream& input, const MessageType& type, size_t& parts) {
  std::map<const FieldDescriptor*, size_t> lengths;
  while (const uint32_t tag = input.ReadTag()) {
    const FieldDescriptor* const field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    const bool is_delimited = Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    // A group's fields would go uncounted, and no message of ours has one.
    if (Wire::GetTagWireType(tag) == Wire::WIRETYPE_START_GROUP) return Unreadable(type);
    ++parts;
    if (field != nullptr && field->is_repeated() && !field->is_packable()) ++lengths[field];
    const int start = input.CurrentPosition();
    if (is_delimited && field != nullptr && field->message_type() != nullptr &&
        parts <= kMostParts) {
      const CodedInputStream::Limit outer = input.ReadLengthAndPushLimit();
      LOSSD_RETURN_IF_ERROR(CountParts(input, *field->message_type(), parts));
      input.PopLimit(outer);
    } else if (!Wire::SkipField(&input, tag)) {
      return Unreadable(type);
    }
    if (field != nullptr && field->name() == "shape") parts += input.CurrentPosition() - start;
  }
  for (const auto& [list, length] : lengths) {
    if (length > kLongestList) return TooLong(*list, length);
  }
  return Ok{};
}

}  // namespace

Status ParseRequest(const grpc::ByteBuffer& bytes, google::protobuf::Message& request) {
  const MessageType& type = *request.GetDescriptor();
  grpc::ByteBuffer shared = bytes;
  if (bytes.Length() > kLongestList) {
    grpc::ProtoBufferReader reader(&shared);
    CodedInputStream input(&reader);
    size_t parts = 0;
    LOSSD_RETURN_IF_ERROR(CountParts(input, type, parts));
    if (parts > kMostParts)
      return TooMany("request", "fields", parts, kMostParts, "send several requests.");
  }
  grpc::ProtoBufferReader reader(&shared);
  if (!reader.status().ok() || !request.ParseFromZeroCopyStream(&reader)) return Unreadable(type);
  return Ok{};
}

}  // namespace lossd::server
