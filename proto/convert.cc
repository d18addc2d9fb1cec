#include "proto/convert.h"

namespace lossd {

DType FromProto(v1::DType dtype) {
  return v1::DType_IsValid(dtype) ? static_cast<DType>(dtype) : DType{};
}

v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(dtype); }

Value FromProto(const v1::Value& value) {
  switch (value.kind_case()) {
    case v1::Value::kBoolValue:
      return value.bool_value();
    case v1::Value::kIntValue:
      return value.int_value();
    case v1::Value::kFloatValue:
      return value.float_value();
    case v1::Value::kStringValue:
      return value.string_value();
    default:
      return {};
  }
}

v1::Value ToProto(const Value& value) {
  v1::Value proto;
  if (const auto* flag = std::get_if<bool>(&value)) proto.set_bool_value(*flag);
  if (const auto* integer = std::get_if<int64_t>(&value)) proto.set_int_value(*integer);
  if (const auto* number = std::get_if<double>(&value)) proto.set_float_value(*number);
  if (const auto* text = std::get_if<std::string>(&value)) proto.set_string_value(*text);
  return proto;
}

Options FromProto(const ProtoOptions& options) {
  Options plain;
  for (const auto& [name, value] : options) plain[name] = FromProto(value);
  return plain;
}

ProtoOptions ToProto(const Options& options) {
  ProtoOptions proto;
  for (const auto& [name, value] : options) proto[name] = ToProto(value);
  return proto;
}

ResidentRef FromProto(const v1::ResidentRef& ref) {
  return {ref.name(), ref.incarnation(), ref.version()};
}

v1::ResidentRef ToProto(const ResidentRef& ref) {
  v1::ResidentRef proto;
  proto.set_name(ref.name);
  proto.set_incarnation(ref.incarnation);
  proto.set_version(ref.version);
  return proto;
}

Resident FromProto(const v1::Resident& resident) {
  std::vector<ResidentShard> shards;
  for (const v1::Shard& shard : resident.shards())
    shards.push_back({shard.device(), shard.start(), shard.stop()});
  return {.name = resident.name(),
          .incarnation = resident.incarnation(),
          .version = resident.version(),
          .dtype = FromProto(resident.dtype()),
          .shape = ToVector(resident.shape()),
          .devices = ToVector(resident.devices()),
          .origin = resident.origin(),
          .leased = resident.leased(),
          .group = resident.group(),
          .revision = resident.revision(),
          .read_only = resident.read_only(),
          .state_bytes = resident.state_bytes(),
          .shards = std::move(shards)};
}

v1::Resident ToProto(const Resident& resident) {
  v1::Resident proto;
  proto.set_name(resident.name);
  proto.set_incarnation(resident.incarnation);
  proto.set_version(resident.version);
  proto.set_dtype(ToProto(resident.dtype));
  Assign(proto.mutable_shape(), resident.shape);
  Assign(proto.mutable_devices(), resident.devices);
  proto.set_origin(resident.origin);
  proto.set_leased(resident.leased);
  proto.set_group(resident.group);
  proto.set_revision(resident.revision);
  proto.set_read_only(resident.read_only);
  proto.set_state_bytes(resident.state_bytes);
  for (const ResidentShard& shard : resident.shards) {
    v1::Shard& added = *proto.add_shards();
    added.set_device(shard.device);
    added.set_start(shard.start);
    added.set_stop(shard.stop);
  }
  return proto;
}

Checkpoint FromProto(const v1::Checkpoint& checkpoint) {
  return {checkpoint.name(), checkpoint.folder(), checkpoint.size_bytes()};
}

v1::Checkpoint ToProto(const Checkpoint& checkpoint) {
  v1::Checkpoint proto;
  proto.set_name(checkpoint.name);
  proto.set_folder(checkpoint.folder);
  proto.set_size_bytes(checkpoint.size_bytes);
  return proto;
}

JobUsage FromProto(const v1::Job& job) {
  JobUsage usage = {.name = job.name(),
                    .residents = job.residents(),
                    .clients = ToVector(job.clients()),
                    .problem = job.problem()};
  for (const v1::JobOnDevice& row : job.devices()) {
    usage.devices.push_back({row.device(), row.weight_bytes(), row.state_bytes(),
                             row.gradient_bytes(), row.compute_seconds(), row.queue_seconds()});
  }
  return usage;
}

v1::Job ToProto(const JobUsage& job) {
  v1::Job proto;
  proto.set_name(job.name);
  proto.set_residents(job.residents);
  Assign(proto.mutable_clients(), job.clients);
  proto.set_problem(job.problem);
  for (const JobUsage::OnDevice& usage : job.devices) {
    v1::JobOnDevice& row = *proto.add_devices();
    row.set_device(usage.device);
    row.set_weight_bytes(usage.weight_bytes);
    row.set_state_bytes(usage.state_bytes);
    row.set_gradient_bytes(usage.gradient_bytes);
    row.set_compute_seconds(usage.compute_seconds);
    row.set_queue_seconds(usage.queue_seconds);
  }
  return proto;
}

Error FromProto(const v1::ErrorDetail& detail) {
  Error error = {.dropped_violations = detail.dropped_violations(),
                 .dropped_arguments = detail.dropped_arguments()};
  for (const v1::Violation& proto : detail.violations()) {
    Violation violation = {.reason = proto.reason(),
                           .arguments = ToVector(proto.arguments()),
                           .message = proto.message(),
                           .expected = proto.expected(),
                           .actual = proto.actual(),
                           .fix = proto.fix()};
    if (proto.has_position()) violation.position = ToVector(proto.position().indices());
    if (proto.has_call_index()) violation.call_index = proto.call_index();
    error.violations.push_back(std::move(violation));
  }
  for (const v1::ArgumentSummary& proto : detail.arguments()) {
    error.arguments.push_back({proto.name(), FromProto(proto.dtype()), ToVector(proto.shape()),
                               proto.device(), proto.origin(), proto.call_index()});
  }
  return error;
}

v1::ErrorDetail ToProto(const Error& error) {
  v1::ErrorDetail detail;
  detail.set_dropped_violations(error.dropped_violations);
  detail.set_dropped_arguments(error.dropped_arguments);
  for (const Violation& violation : error.violations) {
    v1::Violation& proto = *detail.add_violations();
    proto.set_reason(violation.reason);
    Assign(proto.mutable_arguments(), violation.arguments);
    proto.set_message(violation.message);
    proto.set_expected(violation.expected);
    proto.set_actual(violation.actual);
    proto.set_fix(violation.fix);
    if (violation.position)
      Assign(proto.mutable_position()->mutable_indices(), *violation.position);
    if (violation.call_index) proto.set_call_index(*violation.call_index);
  }
  for (const ArgumentSummary& argument : error.arguments) {
    v1::ArgumentSummary& proto = *detail.add_arguments();
    proto.set_name(argument.name);
    proto.set_dtype(ToProto(argument.dtype));
    Assign(proto.mutable_shape(), argument.shape);
    proto.set_device(argument.device);
    proto.set_origin(argument.origin);
    proto.set_call_index(argument.call_index);
  }
  return detail;
}

}  // namespace lossd
