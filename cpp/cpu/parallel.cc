#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jax_attn::cpu {
namespace {

// Shared with helpers that may start after the loop has ended. They then claim nothing, and so
// never touch `body`.
class Loop {
 public:
  Loop(int64_t count, const std::function<void(int64_t)>& body) : count_(count), body_(body) {}

  void work() {
    int64_t finished = 0;
    std::exception_ptr failure;
    for (int64_t index; (index = next_.fetch_add(1)) < count_; ++finished) {
      try {
        if (!failure) body_(index);
      } catch (...) {
        failure = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = failure;
    finished_ += finished;
    if (finished_ == count_) all_finished_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == count_; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& body_;
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  int64_t finished_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

void parallel_for(const ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& body) {
  const auto loop = std::make_shared<Loop>(count, body);
  for (int helper = 1; helper < std::min<int64_t>(pool.threads, count); ++helper) {
    pool.schedule([loop] { loop->work(); });
  }
  loop->work();
  loop->wait();
}

}  // namespace jax_attn::cpu
