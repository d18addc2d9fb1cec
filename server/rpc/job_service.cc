#include <spdlog/spdlog.h>

#include "common/text.h"
#include "lossd/v1/service.grpc.pb.h"
#include "proto/convert.h"
#include "server/rpc/routes.h"
#include "server/rpc/services.h"

namespace lossd::server {
namespace {

// A misspelt name must not pass for a job that has been deleted.
Result<JobPtr> FindListedJob(Jobs& jobs, const std::string& name) {
  std::vector<std::string> names;
  for (const JobUsage& usage : jobs.Usage()) {
    if (!usage.name.empty()) names.push_back(usage.name);
  }
  if (std::ranges::find(names, name) != names.end()) return jobs.Open(name);
  return Violation{
      .reason = reason::kUnknownJob,
      .arguments = {"job"},
      .message = "there is no job " + Quote(name) + ".",
      .fix = names.empty() ? "nothing: the server has none." : SuggestName(name, names)};
}

void ServeDeleteJob(Jobs& jobs, Checkpoints* checkpoints, const v1::DeleteJobRequest& request,
                    UnaryOf<v1::DeleteJobResponse>& call) {
  const JobPtr& own_job = call.engine().job;
  const Result<JobPtr> job =
      request.job() == own_job->name() ? own_job : FindListedJob(jobs, request.job());
  if (!job.ok()) return call.Fail(job.error());
  const Authority authority = {request.lease(), request.force()};
  const auto done = [name = request.job(), answer = call.Answerer()](const Status& deleted) {
    if (deleted.ok()) spdlog::info("job {}: deleted", name);
    answer(deleted);
  };
  if (checkpoints == nullptr) return done((*job)->Clear(authority));
  const auto work = [=](JobCheckpoints& own) { return own.DeleteJob(authority); };
  checkpoints->Run(*job, call.cancellation(), work, done);
}

}  // namespace

ServicePtr MakeJobService(const Backend& backend, Checkpoints* checkpoints) {
  auto routes = std::make_unique<Routes<v1::JobService>>(backend);
  routes->AddUnary<v1::ListJobsRequest, v1::ListJobsResponse>(
      "ListJobs",
      [&](const auto& /*request*/, Unary& call) {
        v1::ListJobsResponse response;
        for (const JobUsage& usage : backend.jobs.Usage()) *response.add_jobs() = ToProto(usage);
        call.Succeed(response);
      },
      Needs::kJob);
  routes->AddUnary<v1::DeleteJobRequest, v1::DeleteJobResponse>(
      "DeleteJob", std::bind_front(ServeDeleteJob, std::ref(backend.jobs), checkpoints),
      Needs::kJob);
  return routes;
}

}  // namespace lossd::server
