// The one way in which the native modules give up the GIL. Use it in place of pybind11's scoped release.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace stoker {

// Releases the GIL for as long as it lives.
//
// While the interpreter exits, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding its
// stack. Through a destructor that aborts the process, and further up it would free Python objects without the
// GIL. Such a thread is put to sleep until the process ends instead, as Python itself does from 3.14 on.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() noexcept(false) { take_back(thread_); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  struct SleepIfUnwound {
    bool returned = false;
    ~SleepIfUnwound() {
      while (!returned) pause();
    }
  };

  // It needs a frame of its own: inlined where nothing may throw, the guard's destructor could be left out.
  [[gnu::noinline]] static void take_back(PyThreadState* thread) {
    SleepIfUnwound guard;
    PyEval_RestoreThread(thread);
    guard.returned = true;
  }

  PyThreadState* thread_;
};

template <class Work>
void without_gil(const Work& work) {
  WithoutGil unlocked;
  work();
}

}  // namespace stoker
