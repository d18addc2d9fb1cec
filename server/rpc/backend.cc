#include "server/rpc/backend.h"

#include "common/macros.h"
#include "common/names.h"

namespace lossd::server {

Result<Engine> Backend::Enter(const Context& context, Needs needs) const {
  LOSSD_RETURN_IF_ERROR(check_peer(context));
  LOSSD_ASSIGN_OR_RETURN(JobPtr job, jobs.Open(JobNameOf(context)));
  if (needs == Needs::kResidents) LOSSD_RETURN_IF_ERROR(job->CheckNotSuspended());
  return Engine{pools, std::move(job), max_queued_calls, observer};
}

std::string JobNameOf(const grpc::ServerContextBase& context) {
  const auto found = context.client_metadata().find(kJobHeader);
  if (found == context.client_metadata().end()) return kDefaultJob;
  return {found->second.begin(), found->second.end()};
}

}  // namespace lossd::server
