// The Client's requests about checkpoints and jobs.

#include "client/cpp/messages.h"
#include "common/macros.h"

namespace lossd {
namespace {

using client::CheckpointStub;
using client::Effect;

template <class Request>
Request Named(const std::string& name) {
  Request request;
  request.set_name(name);
  return request;
}

template <class Response>
Result<Checkpoint> CheckpointOf(Result<Response> response) {
  if (!response.ok()) return std::move(response).error();
  return FromProto(response->checkpoint());
}

}  // namespace

Result<Checkpoint> Client::SaveCheckpoint(const std::string& name) {
  return CheckpointOf(state_->connection.Unary(
      &CheckpointStub::SaveCheckpoint, Named<v1::SaveCheckpointRequest>(name), Effect::kOnce));
}

Result<Checkpoint> Client::RestoreCheckpoint(const std::string& name, bool force) {
  auto request = Named<v1::RestoreCheckpointRequest>(name);
  request.set_force(force);
  return CheckpointOf(
      state_->connection.Unary(&CheckpointStub::RestoreCheckpoint, request, Effect::kOnce));
}

Result<std::vector<Checkpoint>> Client::ListCheckpoints() {
  LOSSD_ASSIGN_OR_RETURN(const auto listed, state_->connection.Unary(
                                                &CheckpointStub::ListCheckpoints,
                                                v1::ListCheckpointsRequest(), Effect::kRepeatable));
  std::vector<Checkpoint> checkpoints;
  for (const v1::Checkpoint& each : listed.checkpoints()) checkpoints.push_back(FromProto(each));
  return checkpoints;
}

Status Client::DeleteCheckpoint(const std::string& name) {
  LOSSD_RETURN_IF_ERROR(state_->connection.Unary(
      &CheckpointStub::DeleteCheckpoint, Named<v1::DeleteCheckpointRequest>(name), Effect::kOnce));
  return Ok{};
}

Result<std::vector<JobUsage>> Client::ListJobs() {
  LOSSD_ASSIGN_OR_RETURN(const auto listed,
                         state_->connection.Unary(&client::JobStub::ListJobs, v1::ListJobsRequest(),
                                                  Effect::kRepeatable));
  std::vector<JobUsage> jobs;
  for (const v1::Job& each : listed.jobs()) jobs.push_back(FromProto(each));
  return jobs;
}

Status Client::DeleteJob(const std::string& name, bool force) {
  v1::DeleteJobRequest request;
  request.set_job(name);
  request.set_force(force);
  LOSSD_RETURN_IF_ERROR(
      state_->connection.Unary(&client::JobStub::DeleteJob, request, Effect::kOnce));
  return Ok{};
}

}  // namespace lossd
