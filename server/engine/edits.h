// The requests that copy, cast or partly overwrite a resident, without its bytes leaving the
// server.

#ifndef LOSSD_SERVER_ENGINE_EDITS_H_
#define LOSSD_SERVER_ENGINE_EDITS_H_

#include "server/engine/contents.h"

namespace lossd::server {

void Copy(const Engine& engine, const Part& source, std::optional<DType> dtype,
          const Naming& naming, const Cancellation& cancellation, ResidentDone done);

void Cast(const Engine& engine, const ResidentRef& ref, DType dtype,
          const Cancellation& cancellation, ResidentDone done);

void WriteRows(const Engine& engine, const Part& target, const std::vector<RowRange>& rows,
               const ResidentRef& source, const Cancellation& cancellation, ResidentDone done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_EDITS_H_
