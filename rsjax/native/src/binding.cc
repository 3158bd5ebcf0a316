// The XLA handlers. Each checks one run's arrays, in the order in which rsjax.native.calls passes them, and gives them
// to the kernel for this processor.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "arrays.h"

namespace rsjax {
namespace {

// The instruction sets that this processor has, the best last.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found = {&baseline};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512);
#endif
  return found;
}

const Kernels* kernels = supported().back();

// Subnormal numbers count as 0 while this lives, as they do in XLA. They would be a hundred times slower.
struct FlushSubnormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

class Pool : public Scratch {
 public:
  Pool() : Scratch{[](Scratch* self, size_t bytes, bool raw) { return static_cast<Pool*>(self)->next(bytes, raw); }} {}
  void rewind() { used_ = 0; }

 private:
  struct Buffer {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
    size_t bytes = 0;
  };

  void* next(size_t bytes, bool raw) {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[used_++];
    if (!buffer.memory || (raw ? buffer.bytes < bytes : buffer.bytes != bytes)) {
      void* memory = nullptr;
      buffer.memory.reset();
      if (posix_memalign(&memory, 64, bytes ? bytes : 1)) throw std::bad_alloc();
      buffer.memory.reset(raw ? memory : std::memset(memory, 0, bytes));
      buffer.bytes = bytes;
    }
    return buffer.memory.get();
  }

  std::vector<Buffer> buffers_;
  size_t used_ = 0;
};

template <class Call>
void execute(Kernel<Call> kernel, const Call& call) {
  thread_local Pool pool;
  [[maybe_unused]] FlushSubnormals flush;
  pool.rewind();
  if (const char* fault = kernel(call, pool)) throw std::invalid_argument(fault);
}

// Calls `one_run` for each run of the batch. The first result of one run has `rank` axes.
template <class Function>
ffi::Error for_each_run(ffi::RemainingArgs arguments, ffi::RemainingRets results, size_t rank, Function one_run) {
  try {
    auto first = results.get<ffi::AnyBuffer>(0);
    require(first.has_value() && (*first)->dimensions().size() >= rank, "the first result", "has too few axes");
    const auto lengths = (*first)->dimensions();
    const ffi::AnyBuffer::Dimensions batch(lengths.begin(), lengths.size() - rank);
    int64_t runs = 1;
    for (int64_t length : batch) runs *= length;
    for (int64_t run = 0; run < runs; run++) one_run(Arrays(arguments, results, batch, run));
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "rsjax kernel: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("rsjax kernel: ") + error.what());
  }
}

Type real_type(const Array& array) { return array.type() == Type::F64 ? Type::F64 : Type::F32; }

// Reads a model, and from it the sizes other than the horizon.
Model read_model(Arrays& arrays, Sizes& sizes, Type real, int span) {
  const Array weight = arrays.argument("weight");
  sizes = {sizes.horizon, weight.length(1), weight.length(2), weight.length(3)};
  require(span > 0 && int64_t(span) * sizes.states <= INT32_MAX, "span", "is out of range");
  const bool counted = weight.type() == Type::S32;
  return {weight.by_step(counted ? Type::S32 : real, sizes, true),
          arrays.argument("code").optional_by_step(Type::S32, sizes, true),
          arrays.argument("divisor").optional_by_step(real, sizes, false),
          arrays.argument("radius").optional_by_step(real, sizes, false),
          counted,
          span};
}

// Tables that each hold some consecutive steps, as [steps, S, width] or, for Q, [steps, S, A, width].
struct Blocks {
  std::vector<void*> rows;
  std::vector<int> widths;
  Type type;

  template <class Next>
  Blocks(Sizes sizes, bool by_action, Next next) {
    rows.reserve(sizes.horizon), widths.reserve(sizes.horizon);
    while (int(rows.size()) < sizes.horizon) {
      const Array block = next();
      if (rows.empty()) type = block.type();
      const int64_t steps = block.length(0), width = block.length(2 + by_action);
      require(steps <= sizes.horizon - int(rows.size()), "the blocks", "hold more steps than the horizon");
      char* data = by_action ? block.as<char>(type, {steps, sizes.states, sizes.actions, width})
                             : block.as<char>(type, {steps, sizes.states, width});
      const int64_t bytes = ffi::ByteWidth(type) * width * sizes.states * (by_action ? sizes.actions : 1);
      for (int64_t step = 0; step < steps; step++) rows.push_back(data + step * bytes), widths.push_back(width);
    }
  }

  Rules rules(Sizes sizes, const Array& ends, const Array& tails) const {
    require(type == Type::S8 || type == Type::S32, "actions", "must be int8 or int32");
    auto read = [&](const Array& array) {
      return ends.absent() ? nullptr : array.as<int32_t>(Type::S32, {sizes.horizon, sizes.states});
    };
    return {rows.data(), widths.data(), read(ends), read(tails), type == Type::S32};
  }
};

// The arguments with which the push and the rollout begin: an MDP and a policy.
struct PolicyInWorld {
  Array offsets, probability, ends, tails;
  Type real;
  Sizes sizes;
  World world;
  Blocks blocks;

  explicit PolicyInWorld(Arrays& arrays)
      : offsets(arrays.argument("offset")),
        probability(arrays.argument("probability")),
        ends(arrays.argument("ends")),
        tails(arrays.argument("tails")),
        real(real_type(probability)),
        sizes{offsets.length(0), probability.length(1), probability.length(2), probability.length(3)},
        world{arrays.argument("next_state").by_step(Type::S32, sizes, true),
              arrays.argument("shift").by_step(Type::S32, sizes, true), probability.by_step(real, sizes, true),
              arrays.argument("start").as(real, {sizes.states})},
        blocks(sizes, false, [&] { return arrays.argument("a block of actions"); }) {}

  Rules rules() const { return blocks.rules(sizes, ends, tails); }
  const int32_t* offset() const { return offsets.as<int32_t>(Type::S32, {sizes.horizon}); }
};

ffi::Error shortfall(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t span, bool proper,
                     double tolerance) {
  return for_each_run(arguments, results, 1, [&](Arrays arrays) {
    const Array expected = arrays.result("expected"), ends = arrays.result("ends"), tails = arrays.result("tails");
    const Type real = real_type(expected);
    ShortfallCall call = {};
    const int horizon = call.sizes.horizon = ends.length(0);
    call.model = read_model(arrays, call.sizes, real, span);
    call.bonus = arrays.argument("bonus").by_step(real, call.sizes, false);
    call.allowed = arrays.argument("allowed").by_step(Type::PRED, call.sizes, false);
    call.start = arrays.argument("start").as(real, {call.sizes.states});
    call.first = arrays.argument("first").as<int32_t>(Type::S32, {horizon + 1});
    call.top = arrays.argument("top").as<int32_t>(Type::S32, {horizon});
    require(call.first[0] >= -(1 << 30) && call.first[horizon] <= 0, "first", "is out of range");
    for (int step = 0; step < horizon; step++) {
      require(call.first[step] <= call.first[step + 1], "first", "must not fall");
      require(call.top[step] >= 0 && call.top[step] < span, "top", "is out of range");
    }
    call.proper = proper, call.tolerance = tolerance;
    const Blocks actions(call.sizes, false, [&] { return arrays.result("a block of actions"); });
    call.rules = actions.rules(call.sizes, ends, tails);
    require(call.rules.wide || call.sizes.actions <= 128, "int8", "cannot hold these actions");
    call.expected = expected.as(real, {actions.widths[0]});
    std::unique_ptr<Blocks> q;
    if (arrays.has_result()) {
      q = std::make_unique<Blocks>(call.sizes, true, [&] { return arrays.result("a block of q"); });
      require(q->type == real && q->widths == actions.widths, "q", "does not match the actions");
      call.q = q->rows.data();
    }
    execute(kernels->shortfall[real == Type::F64], call);
  });
}

ffi::Error markov(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t span, double unit,
                  double tolerance) {
  return for_each_run(arguments, results, 1, [&](Arrays arrays) {
    const Array value = arrays.result("value"), actions = arrays.result("actions");
    const Type real = real_type(value);
    MarkovCall call = {};
    const int horizon = call.sizes.horizon = actions.length(0);
    call.model = read_model(arrays, call.sizes, real, span);
    call.bonus = arrays.argument("bonus").by_step(real, call.sizes, false);
    call.allowed = arrays.argument("allowed").by_step(Type::PRED, call.sizes, false);
    call.reward = arrays.argument("reward").as(real, {horizon});
    call.low = arrays.argument("low").as(real, {horizon});
    call.high = arrays.argument("high").as(real, {horizon});
    const Array aversion = arrays.argument("aversion");
    call.aversion = aversion.absent() ? nullptr : aversion.as(real, {});
    call.unit = unit, call.tolerance = tolerance;
    call.value = value.as(real, {call.sizes.states});
    call.actions = actions.as<int32_t>(Type::S32, {horizon, call.sizes.states});
    if (arrays.has_result()) call.q = arrays.result("q").as(real, {horizon, call.sizes.states, call.sizes.actions});
    execute(kernels->markov[real == Type::F64], call);
  });
}

ffi::Error push(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return for_each_run(arguments, results, 1, [&](Arrays arrays) {
    const PolicyInWorld given(arrays);
    const Array probs = arrays.result("probs");
    const int returns = probs.length(0);
    execute(kernels->push[given.real == Type::F64],
            {given.sizes, given.world, given.rules(), given.offset(), returns, probs.as(given.real, {returns})});
  });
}

ffi::Error rollout(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return for_each_run(arguments, results, 1, [&](Arrays arrays) {
    const PolicyInWorld given(arrays);
    const int horizon = given.sizes.horizon;
    auto result = [&](const char* name, int length) { return arrays.result(name).as<int32_t>(Type::S32, {length}); };
    execute(kernels->rollout[given.real == Type::F64],
            {given.sizes, given.world, given.rules(), given.offset(),
             arrays.argument("key").as<uint32_t>(Type::U32, {2}), result("states", horizon + 1),
             result("actions", horizon), result("shifts", horizon), result("levels", horizon + 1)});
  });
}

// The counts and their codes are updated in place.
ffi::Error count(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t span) {
  return for_each_run(arguments, results, 4, [&](Arrays arrays) {
    const Array actions = arrays.argument("actions"), counts = arrays.argument("count");
    const Sizes sizes = {actions.length(0), counts.length(1), counts.length(2), counts.length(3)};
    require(span > 0 && int64_t(span) * sizes.states <= INT32_MAX, "span", "is out of range");
    auto in_place = [&](const Array& argument, const char* name) {
      const ByStep table = arrays.result(name).by_step(Type::S32, sizes, true);
      require(table.data == argument.by_step(Type::S32, sizes, true).data, name, "must be its argument's own memory");
      require(argument.length(0) == counts.length(0), name, "has the wrong shape");
      return static_cast<int32_t*>(const_cast<void*>(table.data));
    };
    const Array codes = arrays.argument("code");
    require(!codes.absent() || sizes.outcomes == sizes.states * span, "count", "needs a column for every outcome");
    execute(kernels->count,
            {sizes, span, counts.length(0) == 1, arrays.argument("states").as<int32_t>(Type::S32, {sizes.horizon + 1}),
             actions.as<int32_t>(Type::S32, {sizes.horizon}),
             arrays.argument("shifts").as<int32_t>(Type::S32, {sizes.horizon}), in_place(counts, "count"),
             codes.absent() ? nullptr : in_place(codes, "code")});
  });
}

ffi::Error grid_shortfall(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t tangent, double tolerance) {
  return for_each_run(arguments, results, 2, [&](Arrays arrays) {
    const Array value = arrays.result("value"), actions = arrays.result("actions");
    const Type real = real_type(value);
    GridCall call = {};
    const int horizon = call.sizes.horizon = actions.length(0), columns = call.columns = value.length(1);
    require(tangent > 0 && tangent < columns && columns <= 1 << 20, "tangent", "does not fit the columns");
    call.tangent = tangent, call.tolerance = tolerance;
    call.model = read_model(arrays, call.sizes, real, 1);
    const int states = call.sizes.states;
    call.bonus = arrays.argument("bonus").by_step(real, call.sizes, false);
    call.allowed = arrays.argument("allowed").by_step(Type::PRED, call.sizes, false);
    call.reward = arrays.argument("reward").by_step(real, call.sizes, true);
    call.worth = arrays.argument("worth").as(real, {horizon});
    call.centre = arrays.argument("centre").as(real, {horizon + 1, states});
    call.highest = arrays.argument("highest").as(real, {horizon});
    call.spacing = arrays.argument("spacing").as(real, {});
    call.bend = arrays.argument("bend").as(real, {});
    call.steepest = arrays.argument("steepest").as(real, {});
    call.value = value.as(real, {states, columns});
    call.wide = call.sizes.actions >= 128;
    call.actions = actions.as(call.wide ? Type::S32 : Type::S8, {horizon, states, columns});
    execute(kernels->grid_shortfall[real == Type::F64], call);
  });
}

ffi::Error push_cells(ffi::RemainingArgs arguments, ffi::RemainingRets results, bool exact) {
  return for_each_run(arguments, results, 2, [&](Arrays arrays) {
    const Array cells = arrays.result("cells"), marks = arrays.argument("marks"), chance = arrays.argument("probability");
    const Type real = real_type(cells);
    CellCall call = {};
    call.sizes = {marks.length(0) - 1, chance.length(1), chance.length(2), chance.length(3)};
    call.marks = marks.length(1);
    const int horizon = call.sizes.horizon, states = call.sizes.states;
    require(horizon > 0 && call.marks > 1 && call.marks <= 1 << 24, "marks", "has too few or too many entries");
    call.mark = marks.as(real, {horizon + 1, call.marks});
    call.probability = chance.by_step(real, call.sizes, true);
    call.reward = arrays.argument("reward").by_step(real, call.sizes, true);
    call.start = arrays.argument("start").as(real, {states});
    call.worth = arrays.argument("worth").as(real, {horizon});
    call.at_horizon = arrays.argument("terminal reward").as(real, {states});
    const Array origin = arrays.argument("origin"), density = arrays.argument("density");
    if (!origin.absent()) call.origin = origin.as(real, {horizon, states}), call.density = density.as(real, {});
    call.next_state = arrays.argument("next_state").by_step(Type::S32, call.sizes, true);
    const Array table = arrays.argument("table");
    const int width = call.cells_of_policy = call.origin ? table.length(2) : call.marks;
    require(width <= 1 << 24, "table", "has too many cells");
    call.kind = table.type() == real ? CellCall::kProbabilities : table.type() == Type::S8 ? CellCall::kNarrow : CellCall::kWide;
    call.table = table.type() == real ? table.as(real, {horizon, states, width, call.sizes.actions})
                                      : table.as(table.type() == Type::S8 ? Type::S8 : Type::S32, {horizon, states, width});
    call.exact = exact, call.cells = cells.as(real, {5, call.marks});
    execute(kernels->push_cells[real == Type::F64], call);
  });
}

ffi::Error gamma(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return for_each_run(arguments, results, 1, [&](Arrays arrays) {
    const Array drawn = arrays.result("drawn");
    const Type real = real_type(drawn);
    const int count = drawn.length(0);
    execute(kernels->gamma[real == Type::F64], {arrays.argument("key").as<uint32_t>(Type::U32, {2}), count,
                                                arrays.argument("shape").as(real, {count}), drawn.as(real, {count})});
  });
}

auto arrays() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets(); }

}  // namespace
}  // namespace rsjax

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_shortfall, rsjax::shortfall,
                              rsjax::arrays().Attr<int32_t>("span").Attr<bool>("proper").Attr<double>("tolerance"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_markov, rsjax::markov,
                              rsjax::arrays().Attr<int32_t>("span").Attr<double>("unit").Attr<double>("tolerance"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_push, rsjax::push, rsjax::arrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_rollout, rsjax::rollout, rsjax::arrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_count, rsjax::count, rsjax::arrays().Attr<int32_t>("span"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_grid_shortfall, rsjax::grid_shortfall,
                              rsjax::arrays().Attr<int32_t>("tangent").Attr<double>("tolerance"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_push_cells, rsjax::push_cells, rsjax::arrays().Attr<bool>("exact"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_gamma, rsjax::gamma, rsjax::arrays());

// For tests: uses the instruction set with this index, or the best if there is no such set. Returns how many there are.
extern "C" int rsjax_use_instructions(int index) {
  const auto found = rsjax::supported();
  rsjax::kernels = index >= 0 && index < int(found.size()) ? found[index] : found.back();
  return found.size();
}

#pragma GCC visibility pop

// These kernels gain nothing from wide vectors, so each is compiled once, and has its own handlers.
#include "layers.h"
#include "leap.h"
