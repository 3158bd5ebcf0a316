// Reading the arrays of an XLA call, one run of a batch at a time, with their types and shapes checked.
//
// Under jax.vmap every array has the same number of leading batch axes. An argument's may have length 1.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace rsjax {

namespace ffi = xla::ffi;
using Type = ffi::DataType;
using Shape = std::initializer_list<int64_t>;

inline void require(bool condition, const char* name, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + fault);
}

// One run's part of an array.
class Array {
 public:
  Array(ffi::AnyBuffer buffer, const char* name, ffi::AnyBuffer::Dimensions batch, int64_t run)
      : buffer_(buffer), name_(name), skipped_(batch.size()) {
    const auto lengths = buffer.dimensions();
    require(lengths.size() >= skipped_, name, "has too few axes");
    int64_t stride = ffi::ByteWidth(buffer.element_type()), offset = 0;
    for (size_t axis = lengths.size(); axis-- > 0; stride *= lengths[axis]) {
      if (axis >= skipped_) continue;
      require(lengths[axis] == 1 || lengths[axis] == batch[axis], name, "has the wrong batch size");
      offset += run % batch[axis] % lengths[axis] * stride;
      run /= batch[axis];
    }
    data_ = stride ? static_cast<char*>(buffer.untyped_data()) + offset : nullptr;
  }

  Type type() const { return buffer_.element_type(); }

  // An argument that is left out is passed as an empty array.
  bool absent() const { return !data_; }

  int length(size_t axis) const {
    require(skipped_ + axis < buffer_.dimensions().size(), name_, "has too few axes");
    const int64_t length = buffer_.dimensions()[skipped_ + axis];
    require(length > 0 && length <= 1 << 30, name_, "has an axis that is empty or too long");
    return length;
  }

  template <class T = void>
  T* as(Type wanted, Shape shape) const {
    require(type() == wanted, name_, "has the wrong type");
    require(buffer_.dimensions().size() == skipped_ + shape.size(), name_, "has the wrong number of axes");
    size_t axis = 0;
    for (int64_t expected : shape) require(length(axis++) == expected, name_, "has the wrong shape");
    return static_cast<T*>(data_);
  }

  // An array of shape [1 or H, S, A], with a last axis of O if `by_outcome`.
  ByStep by_step(Type wanted, Sizes sizes, bool by_outcome) const {
    const int64_t steps = length(0) == 1 ? 1 : sizes.horizon, pairs = int64_t(sizes.states) * sizes.actions;
    const void* data = by_outcome ? as(wanted, {steps, sizes.states, sizes.actions, sizes.outcomes})
                                  : as(wanted, {steps, sizes.states, sizes.actions});
    return {data, steps == 1 ? 0 : pairs * (by_outcome ? sizes.outcomes : 1)};
  }

  ByStep optional_by_step(Type wanted, Sizes sizes, bool by_outcome) const {
    return absent() ? ByStep{} : by_step(wanted, sizes, by_outcome);
  }

 private:
  ffi::AnyBuffer buffer_;
  const char* name_;
  size_t skipped_;
  void* data_;
};

// Hands out one run's arguments and results in order.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs arguments, ffi::RemainingRets results, ffi::AnyBuffer::Dimensions batch, int64_t run)
      : arguments_(arguments), results_(results), batch_(batch), run_(run) {}

  Array argument(const char* name) {
    const auto buffer = arguments_.get<ffi::AnyBuffer>(next_argument_++);
    require(buffer.has_value(), name, "is missing");
    return Array(*buffer, name, batch_, run_);
  }

  Array result(const char* name) {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    require(buffer.has_value(), name, "is missing");
    return Array(**buffer, name, batch_, run_);
  }

  bool has_result() const { return next_result_ < results_.size(); }

 private:
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  ffi::AnyBuffer::Dimensions batch_;
  int64_t run_;
  size_t next_argument_ = 0, next_result_ = 0;
};

}  // namespace rsjax
