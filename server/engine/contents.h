// The values of a resident, or of its optimizer state, and the request that overwrites them whole.

#ifndef LOSSD_SERVER_ENGINE_CONTENTS_H_
#define LOSSD_SERVER_ENGINE_CONTENTS_H_

#include "server/engine/residents.h"

namespace lossd::server {

// A resident's own values if `state` is empty, else that tensor of its optimizer state.
struct Part {
  ResidentRef resident;
  std::string state;
};

// A Part as it is now. Read its bytes only with Access.
struct FoundPart {
  Status CheckRows(RowRange rows) const;
  int64_t RowBytes() const { return ByteCount(dtype, {{RowsOf(shape).width}}); }

  StoredPtr owner;
  DType dtype = {};
  Shape shape;
  TensorMemory memory;
};

Result<FoundPart> FindPart(const Engine& engine, const Part& part);

// Fails for a read-only or replicated resident. `deed` is such as "overwritten".
Status CheckChangeable(const Resident& resident, const std::string& deed);

// Checks and admits new values, and uploads their inline bytes. If they are streamed, the caller
// fills the memory before Overwrite.
Result<TensorMemory> PrepareOverwrite(const Engine& engine, const Part& part,
                                      const InlineTensor& tensor);
void Overwrite(const Engine& engine, Part part, DType dtype, TensorMemory values,
               const Cancellation& cancellation, ResidentDone done);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_ENGINE_CONTENTS_H_
