// Conversions that the server and the C++ client share.

#ifndef LOSSD_PROTO_CONVERT_H_
#define LOSSD_PROTO_CONVERT_H_

#include <string>

#include "lossd/error.h"
#include "lossd/types.h"
#include "lossd/v1/checkpoints.pb.h"
#include "lossd/v1/errors.pb.h"
#include "lossd/v1/jobs.pb.h"
#include "lossd/v1/residents.pb.h"

namespace lossd {

using ProtoOptions = google::protobuf::Map<std::string, v1::Value>;

// A number that this version does not know becomes DType{}, which has no name.
DType FromProto(v1::DType dtype);
Value FromProto(const v1::Value& value);
Options FromProto(const ProtoOptions& options);
ResidentRef FromProto(const v1::ResidentRef& ref);
Resident FromProto(const v1::Resident& resident);
Checkpoint FromProto(const v1::Checkpoint& checkpoint);
JobUsage FromProto(const v1::Job& job);
Error FromProto(const v1::ErrorDetail& detail);

v1::DType ToProto(DType dtype);
v1::Value ToProto(const Value& value);
ProtoOptions ToProto(const Options& options);
v1::ResidentRef ToProto(const ResidentRef& ref);
v1::Resident ToProto(const Resident& resident);
v1::Checkpoint ToProto(const Checkpoint& checkpoint);
v1::Job ToProto(const JobUsage& job);
v1::ErrorDetail ToProto(const Error& error);

template <class Repeated>
auto ToVector(const Repeated& field) {
  return std::vector<typename Repeated::value_type>(field.begin(), field.end());
}

template <class Repeated, class T>
void Assign(Repeated* field, const std::vector<T>& values) {
  field->Assign(values.begin(), values.end());
}

}  // namespace lossd

#endif  // LOSSD_PROTO_CONVERT_H_
