// The law of the return under a deterministic policy. Its definition is rsjax.operators.push.
//
// Each state keeps the range of levels that hold mass. The range is read in chunks: an empty chunk is passed over, and
// any other is split into a part for each action that is taken in it. Consecutive parts of one action move together.

template <class Real>
class Push {
  static constexpr int kChunk = 16;  // It fixes the order of the additions, so it does not follow the vector's width.

  static constexpr int kMostPoints = 3;  // A part with no more levels than this is moved one level at a time.

  struct Point {
    int level;
    Real mass;
  };
  struct Range {
    int begin, end;  // Empty if end is 0.
  };

 public:
  Push(const PushCall& call, Scratch& scratch) : call_(call), sizes_(call.sizes), stride_(call.returns + kChunk) {
    for (int i = 0; i < 2; i++) {
      masses_[i] = take<Real>(scratch, sizes_.states * stride_);
      ranges_[i] = take<Range>(scratch, sizes_.states);
    }
    for (int lane = 0; lane < kLanes<Real>; lane++) bits_[lane] = 1 << lane;
    parts_ = take<Real>(scratch, stride_ + kChunk);
    points_ = take<Point>(scratch, stride_);
    levels_ = take<int>(scratch, stride_ / kChunk + 1);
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
    Real* mass = masses_[step_ & 1] + state * stride_;
    if (range.end - range.begin == 1) {
      const Real single = mass[range.begin];
      mass[range.begin] = 0;
      auto add = [&](Real* to, Real chance) { to[range.begin] += chance * single; };
      return spread(state, rule.action(range.begin), range, add);
    }
    int count = 0, singles = 0, action = 0;
    Range held = {};
    auto move_parts = [&] {
      spread(state, action, held, [&](Real* to, Real chance) {
        for (int i = 0; i < singles; i++) to[points_[i].level] += chance * points_[i].mass;
        for (int i = 0; i < count; i++)
          for (int lane = 0; lane < kChunk; lane += kLanes<Real>)
            store(to + levels_[i] + lane, load(to + levels_[i] + lane) + chance * load(parts_ + i * kChunk + lane));
      });
      count = singles = 0, held = {};
    };
    for (int level = range.begin; level < range.end; level += kChunk) {
      unsigned left = 0;
      for (int lane = 0; lane < kChunk; lane += kLanes<Real>) left |= nonzero_lanes(mass + level + lane) << lane;
      if (!left) continue;
      while (left) {
        const int first = level + __builtin_ctz(left), taken = rule.action(first);
        unsigned lanes = rule.taking(taken, level, left);
        if (held.end && taken != action) move_parts();
        left &= ~lanes, action = taken, held = {held.end ? held.begin : first, level + 32 - __builtin_clz(lanes)};
        if (__builtin_popcount(lanes) <= kMostPoints) {
          for (; lanes; lanes &= lanes - 1)
            points_[singles++] = {level + __builtin_ctz(lanes), mass[level + __builtin_ctz(lanes)]};
          continue;
        }
        Real* part = parts_ + count * kChunk;
        for (int lane = 0; lane < kChunk; lane += kLanes<Real>)
          store(part + lane, (bits_ & int(lanes >> lane)) != 0 ? load(mass + level + lane) : 0);
        levels_[count++] = level;
      }
      for (int lane = 0; lane < kChunk; lane += kLanes<Real>) store(mass + level + lane, Vector<Real>{});
    }
    if (held.end) move_parts();
  }

  // Calls `add` with each outcome's row of mass, moved by its shift, and its chance. An action that does not exist
  // loses its mass.
  template <class Add>
  void spread(int state, int action, Range held, Add add) {
    if (!within(action, sizes_.actions)) return;
    const int64_t first = (int64_t(state) * sizes_.actions + action) * sizes_.outcomes;
    const int32_t* next_state = at<int32_t>(call_.world.next_state, step_) + first;
    const int32_t* shifts = at<int32_t>(call_.world.shift, step_) + first;
    const Real* probability = at<Real>(call_.world.probability, step_) + first;
    Real* const masses = masses_[~step_ & 1];
    Range* const ranges = ranges_[~step_ & 1];
    const int outcomes = sizes_.outcomes, states = sizes_.states, room = call_.returns - held.end + 1;
    for (int outcome = 0; outcome < outcomes; outcome++) {
      const int to = next_state[outcome], shift = shifts[outcome];
      if (probability[outcome] == 0) continue;
      if (!within(to, states) || !within(shift, room)) {
        error_ = kBadOutcome;
        continue;
      }
      add(masses + to * stride_ + shift, probability[outcome]);
      const Range old = ranges[to];
      ranges[to] = {lesser(old.end ? old.begin : INT32_MAX, held.begin + shift), greater(old.end, held.end + shift)};
    }
  }

  const PushCall call_;
  const Sizes sizes_;
  const int64_t stride_;
  Real *masses_[2], *parts_;
  int* levels_;  // The level at which each part's chunk begins.
  Point* points_;
  decltype(Vector<Real>{} < 0) bits_;  // Each lane's own bit.
  Range* ranges_[2];
  int step_;
  const char* error_ = nullptr;
};
