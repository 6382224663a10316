// What the device tells Python: faults, host waits and NCCL calls.
#pragma once

#include <string>

// Python's own functions, declared here so that no Python headers are needed.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

namespace emulated {

// The values of `Kind` in reports.py.
enum class Report { Fault, HostWait, NcclCall };

inline void (*listener)(int kind, const char* text) = nullptr;

// This takes the GIL, so the caller must not hold `state_mutex`.
inline void report(Report kind, const std::string& text) {
  if (!listener) return;
  int gil = PyGILState_Ensure();
  void *type, *value, *traceback;  // Tensors are also freed while an exception is on its way up.
  PyErr_Fetch(&type, &value, &traceback);
  listener(static_cast<int>(kind), text.c_str());
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
}

}  // namespace emulated
