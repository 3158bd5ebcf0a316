// What the binding hands to a kernel: one run's arrays, whose shapes it has checked. A kernel checks the indices that
// it reads, and returns null or the cause of its failure.
//
// kernels.cc is compiled once for each instruction set. This header therefore holds data and no functions: the linker
// would keep one copy of an inline function, and that copy might use instructions which the processor lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rsjax {

// An array whose first axis is the step. The stride is 0 if one row serves every step, and data is null if it is absent.
struct ByStep {
  const void* data;
  int64_t stride;
};

struct Sizes {
  int horizon, states, actions, outcomes;
};

// A learner's weights on outcomes, as in rsjax.operators.OutcomeWeights.
struct Model {
  ByStep weight, code, divisor, radius;
  bool counted;  // Whether the weights are int32. If not, they are real.
  int span;
};

// The true outcomes of an MDP.
struct World {
  ByStep next_state, shift, probability;
  const void* start;
};

// A deterministic policy. Row s of rows[h] has widths[h] actions. If there are ends, a row is only defined before
// ends[h, s], and its action from there on is tails[h, s].
struct Rules {
  void* const* rows;
  const int* widths;
  int32_t *ends, *tails;
  bool wide;  // Whether the actions are int32. If not, they are int8.
};

// Working memory that the binding keeps between calls. The nth request of a call gets the nth buffer of the last call
// if their sizes agree, and a new buffer of zeros if not. Each is aligned for any vector. A raw request
// gets any buffer that is large enough, with whatever it holds, so that the part which is never used costs nothing.
struct Scratch {
  void* (*take)(Scratch* self, size_t bytes, bool raw);
};

struct ShortfallCall {
  Sizes sizes;
  Model model;
  ByStep bonus, allowed;
  const void* start;
  const int32_t *first, *top;  // Each step's first position, [H + 1], and its highest shift, [H].
  bool proper;                 // Whether values go on left of a window with slope -1. If not, the slope is 0.
  double tolerance;
  Rules rules;
  void* expected;
  void* const* q;  // Each step's [S, A, width], or null.
};

struct MarkovCall {
  Sizes sizes;
  Model model;
  ByStep bonus, allowed;
  const void *reward, *low, *high;  // For each step: its least reward, and the bounds on the sum of those that remain.
                                    // With a radius, `high` is the highest reward of the step.
  const void* aversion;             // Null for the mean.
  double unit, tolerance;
  int32_t* actions;
  void *value, *q;  // q may be null.
};

struct PushCall {
  Sizes sizes;
  World world;
  Rules rules;
  const int32_t* offset;
  int returns;
  void* probs;
};

struct RolloutCall {
  Sizes sizes;
  World world;
  Rules rules;
  const int32_t* offset;
  const uint32_t* key;
  int32_t *states, *actions, *shifts, *levels;
};

struct CountCall {
  Sizes sizes;
  int span;
  bool pooled;
  const int32_t *states, *actions, *shifts;
  int32_t *count, *code;  // code may be null.
};

struct GridCall {
  Sizes sizes;
  Model model;
  ByStep bonus, allowed, reward;
  const void *worth, *centre, *highest, *spacing, *bend, *steepest;  // [H], [H + 1, S], [H] and three numbers.
  int columns, tangent;
  double tolerance;
  bool wide;  // Whether the actions are int32. If not, they are int8.
  void *value, *actions;
};

struct CellCall {
  Sizes sizes;
  int marks, cells_of_policy;
  const void* mark;  // [H + 1, marks].
  ByStep probability, reward, next_state;
  const void *start, *worth, *at_horizon;  // [S], [H] and [S].
  const void *origin, *density;            // [H, S] and a number, or null if the policy has a cell for each mark.
  enum { kNarrow, kWide, kProbabilities } kind;
  const void* table;
  bool exact;
  void* cells;
};

struct GammaCall {
  const uint32_t* key;
  int count;
  const void* shape;
  void* drawn;
};

template <class Call>
using Kernel = const char* (*)(const Call&, Scratch&);

// Of each pair, the first works in float32 and the second in float64.
struct Kernels {
  Kernel<ShortfallCall> shortfall[2];
  Kernel<MarkovCall> markov[2];
  Kernel<PushCall> push[2];
  Kernel<RolloutCall> rollout[2];
  Kernel<CountCall> count;
  Kernel<GridCall> grid_shortfall[2];
  Kernel<CellCall> push_cells[2];
  Kernel<GammaCall> gamma[2];
};

extern const Kernels baseline, avx2, avx512;

}  // namespace rsjax
