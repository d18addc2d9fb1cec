// The commands on jobs.

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/macros.h"
#include "common/text.h"

namespace lossd::cli {
namespace {

std::string FormatSeconds(double seconds) { return absl::StrFormat("%.2f s", seconds); }

}  // namespace

Status RunTop(const Invocation& invocation) {
  LOSSD_ASSIGN_OR_RETURN(const std::vector<JobUsage> jobs, invocation.client.ListJobs());
  Table usage = {{"JOB", "DEVICE", "WEIGHTS", "STATE", "GRADIENTS", "CLIENTS", "COMPUTE", "QUEUE"}};
  Table clients = {{"JOB", "CLIENT"}};
  for (const JobUsage& job : jobs) {
    const std::string name = job.name.empty() ? "(loaded)" : job.name;
    const std::vector<JobUsage::OnDevice> nowhere = {{"-"}};
    for (const JobUsage::OnDevice& row : job.devices.empty() ? nowhere : job.devices) {
      usage.push_back({name, row.device, FormatBytes(row.weight_bytes),
                       FormatBytes(row.state_bytes), FormatBytes(row.gradient_bytes),
                       absl::StrCat(job.clients.size()), FormatSeconds(row.compute_seconds),
                       FormatSeconds(row.queue_seconds)});
    }
    for (const std::string& client : job.clients) clients.push_back({name, client});
  }
  PrintTable(usage);
  if (clients.size() > 1) {
    std::cout << '\n';
    PrintTable(clients);
  }
  for (const JobUsage& job : jobs) {
    if (!job.problem.empty()) std::cout << '\n' << job.problem << '\n';
  }
  return Ok{};
}

Status RunDrop(const Invocation& invocation) {
  return invocation.client.DeleteJob(invocation.words[0], invocation.flags.force);
}

}  // namespace lossd::cli
