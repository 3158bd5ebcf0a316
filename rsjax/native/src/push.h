// The law of the return under a deterministic policy. Its definition is rsjax.operators.push.
//
// Each state keeps the range of levels that hold mass. The range is read in chunks: an empty chunk is passed over, and
// any other is pushed through the outcomes of just those actions that are taken in it.

template <class Real>
class Push {
  static constexpr int kChunk = 16;  // It fixes the order of the additions, so it does not follow the vector's width.

  struct Range {
    int begin, end;  // Empty if end is 0.
  };

 public:
  Push(const PushCall& call, Scratch& scratch) : call_(call), sizes_(call.sizes), stride_(call.returns + kChunk) {
    for (int i = 0; i < 2; i++) {
      masses_[i] = take<Real>(scratch, sizes_.states * stride_);
      ranges_[i] = take<Range>(scratch, sizes_.states);
    }
  }

  // Mass and ranges are cleared as they are read, so the scratch memory is all 0 again at the end.
  const char* run() {
    for (int state = 0; state < sizes_.states; state++)
      if (const Real start = static_cast<const Real*>(call_.world.start)[state]; start != 0)
        masses_[0][state * stride_] = start, ranges_[0][state] = {0, 1};
    for (step_ = 0; step_ < sizes_.horizon; step_++)
      for (int state = 0; state < sizes_.states; state++)
        if (ranges_[step_ & 1][state].end) push(state);

    Real* probs = static_cast<Real*>(call_.probs);
    memset(probs, 0, sizeof(Real) * call_.returns);
    for (int state = 0; state < sizes_.states; state++) {
      Real* mass = masses_[step_ & 1] + state * stride_;
      const Range range = ranges_[step_ & 1][state];
      for (int level = range.begin; level < range.end; level++) probs[level] += mass[level], mass[level] = 0;
      ranges_[step_ & 1][state] = {};
    }
    return error_;
  }

 private:
  void push(int state) {
    const Range range = ranges_[step_ & 1][state];
    ranges_[step_ & 1][state] = {};
    const Rule rule(call_.rules, call_.offset, sizes_.states, step_, state);
    for (int level = range.begin; level < range.end; level += kChunk) {
      Real* chunk = masses_[step_ & 1] + state * stride_ + level;
      if (range.end - level == 1) {
        if (*chunk != 0) spread(state, rule.action(level), level, chunk, 1);
        *chunk = 0;
        break;
      }
      unsigned left = 0;
      for (int lane = 0; lane < kChunk; lane += kLanes<Real>) left |= nonzero_lanes(chunk + lane) << lane;
      if (!left) continue;
      const bool constant = rule.constant_from(level);
      while (left) {
        const int action = rule.action(level + __builtin_ctz(left));
        unsigned lanes = constant ? left : 0;
        for (unsigned rest = left & ~lanes; rest; rest &= rest - 1)
          if (rule.action(level + __builtin_ctz(rest)) == action) lanes |= rest & -rest;
        left &= ~lanes;
        spread(state, action, level, chunk, lanes);
      }
      memset(chunk, 0, sizeof(Real) * kChunk);
    }
  }

  // Moves the mass in some lanes of a chunk. An action that does not exist loses it.
  void spread(int state, int action, int level, const Real* chunk, unsigned lanes) {
    if (!within(action, sizes_.actions)) return;
    const int64_t first = (int64_t(state) * sizes_.actions + action) * sizes_.outcomes;
    const int32_t* next_state = at<int32_t>(call_.world.next_state, step_) + first;
    const int32_t* shift = at<int32_t>(call_.world.shift, step_) + first;
    const Real* probability = at<Real>(call_.world.probability, step_) + first;
    const int begin = __builtin_ctz(lanes), end = 32 - __builtin_clz(lanes);
    const bool single = end - begin == 1;
    Real part[kChunk];
    if (!single)
      for (int lane = 0; lane < kChunk; lane++) part[lane] = chunk[lane] * Real(lanes >> lane & 1);

    for (int outcome = 0; outcome < sizes_.outcomes; outcome++) {
      const Real chance = probability[outcome];
      if (chance == 0) continue;
      if (!within(next_state[outcome], sizes_.states) || !within(shift[outcome], call_.returns - level - end + 1)) {
        error_ = kBadOutcome;
        continue;
      }
      const int target = level + shift[outcome];
      Real* to = masses_[~step_ & 1] + next_state[outcome] * stride_ + target;
      if (single) {
        to[begin] += chance * chunk[begin];
      } else {
        for (int lane = 0; lane < kChunk; lane += kLanes<Real>)
          store(to + lane, load(to + lane) + chance * load(part + lane));
      }
      Range& range = ranges_[~step_ & 1][next_state[outcome]];
      range = {range.end ? lesser(range.begin, target + begin) : target + begin, greater(range.end, target + end)};
    }
  }

  const PushCall call_;
  const Sizes sizes_;
  const int64_t stride_;
  Real* masses_[2];
  Range* ranges_[2];
  int step_;
  const char* error_ = nullptr;
};
