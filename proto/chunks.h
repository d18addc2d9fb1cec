// Stream messages as raw bytes, so that a chunk is copied once on its way in, and not at all on its
// way out. Every stream message has `bytes chunk = 2`.

#ifndef LOSSD_PROTO_CHUNKS_H_
#define LOSSD_PROTO_CHUNKS_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <optional>
#include <vector>

#include "common/files.h"

namespace lossd {

// The size of the chunks that we send. Smaller ones were slower, and larger ones no faster.
// Receivers take any size.
inline constexpr int64_t kChunkBytes = 1 << 20;

// The pieces of the message's chunk. Nothing if the message is not just a chunk.
std::optional<std::vector<grpc::Slice>> ChunkOf(const grpc::ByteBuffer& message);

// A message that shares `chunk`.
grpc::ByteBuffer ChunkMessage(SharedBytes chunk);

bool Parse(const grpc::ByteBuffer& bytes, google::protobuf::Message& message);
grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

}  // namespace lossd

#endif  // LOSSD_PROTO_CHUNKS_H_
