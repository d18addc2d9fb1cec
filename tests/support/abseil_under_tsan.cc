// Under TSan, Abseil's header calls this function, which its prebuilt library lacks.

#include "absl/synchronization/mutex.h"

#ifdef ABSL_HAVE_THREAD_SANITIZER
void absl::Mutex::Dtor() {}
#endif
