// The requests that overwrite the values of a resident, or of its optimizer state.

#ifndef LOSSD_SERVER_ENGINE_CONTENTS_H_
#define LOSSD_SERVER_ENGINE_CONTENTS_H_

#include "server/engine/residents.h"

namespace lossd::server {

// A resident's own values if `state` is empty, else that tensor of its optimizer state.
struct Part {
  ResidentRef resident;
  std::string state;
};

// Checks and admits new values, and uploads their inline bytes. If they are streamed, the caller
// fills the memory before Overwrite.
Result<TensorMemory> PrepareOverwrite(const Engine& engine, const Part& part,
                                      const InlineTensor& tensor);
void Overwrite(const Engine& engine, Part part, TensorMemory values,
               const Cancellation& cancellation, ResidentDone done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_CONTENTS_H_
