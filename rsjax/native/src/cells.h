// The forward push of the true return through the marks of a counter. Its definition is
// rsjax.operators.forward.cells.
//
// Only the marks that hold mass, and the actions that are taken there, cost anything. A reward mostly moves neighbouring
// marks by the same number of places, so they are moved a chunk at a time.

template <class Real>
class CellPush {
  static constexpr int kChunk = 16;  // It fixes the order of the additions, so it does not follow the vector's width.

  // A row has these five arrays over the marks. The first three are sums, and the others maxima.
  enum { kMass, kFirst, kSecond, kBelow, kAbove, kFields };

  struct Range {
    int begin, end;  // Empty if end is 0.
  };

 public:
  CellPush(const CellCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        stride_(call.marks + 2 * kChunk),
        rows_(take<Real>(scratch, (2 * int64_t(sizes_.states) + 2) * kFields * stride_, true)),
        ranges_(take<Range>(scratch, 2 * sizes_.states + sizes_.actions)),
        entry_(take<int32_t>(scratch, stride_)),
        share_(take<Real>(scratch, 3 * stride_)),
        mark_(share_ + stride_),
        next_(mark_ + stride_),
        down_(row(2, 0)),
        up_(row(2, 1)) {}

  // Ranges are cleared as they are read. A row is defined only within its range.
  const char* run() {
    for (int state = 0; state < sizes_.states; state++)
      if (const Real start = static_cast<const Real*>(call_.start)[state]; start != 0) {
        for (int field = 0; field < kFields; field++) row(0, state)[field * stride_] = field == kMass ? start : 0;
        ranges_[state] = {0, 1};
      }
    for (step_ = 0; step_ < sizes_.horizon; step_++) {
      const Real* marks = static_cast<const Real*>(call_.mark) + int64_t(step_) * call_.marks;
      memcpy(mark_, marks, sizeof(Real) * call_.marks), memcpy(next_, marks + call_.marks, sizeof(Real) * call_.marks);
      for (int state = 0; state < sizes_.states; state++) push(state);
    }
    Range whole = {0, call_.marks};
    clear(down_, 0, call_.marks), clear(up_, 0, call_.marks);
    for (int state = 0; state < sizes_.states; state++) {
      Range& range = ranges_[(step_ & 1) * sizes_.states + state];
      if (range.end) add(down_, whole, row(step_ & 1, state), up_, range, 1);
      range = {};
    }
    for (int field = 0; field < kFields; field++)
      memcpy(static_cast<Real*>(call_.cells) + field * call_.marks, down_ + field * stride_, sizeof(Real) * call_.marks);
    return error_;
  }

 private:
  Real* row(int side, int state) const { return rows_ + (int64_t(side) * sizes_.states + state) * kFields * stride_; }

  void clear(Real* to, int begin, int end) const {
    for (int field = 0; field < kFields; field++, to += stride_)
      for (int k = begin; k < end; k++) to[k] = field < kBelow ? 0 : -INFINITY;
  }

  // Adds two rows, with this chance, to one whose range is `held`.
  void add(Real* __restrict to, Range& held, const Real* one, const Real* other, Range range, Real chance) const {
    if (!held.end) held = {range.begin, range.begin};
    clear(to, range.begin, held.begin), clear(to, held.end, range.end);
    held = {lesser(held.begin, range.begin), greater(held.end, range.end)};
    for (int field = 0; field < kFields; field++, to += stride_, one += stride_, other += stride_)
      if (field < kBelow)
        for (int k = range.begin; k < range.end; k++) to[k] += chance * (one[k] + other[k]);
      else
        for (int k = range.begin; k < range.end; k++) to[k] = greater(to[k], greater(one[k], other[k]));
  }

  void push(int state) {
    Range range = ranges_[(step_ & 1) * sizes_.states + state];
    ranges_[(step_ & 1) * sizes_.states + state] = {};
    const Real* from = row(step_ & 1, state);
    while (range.begin < range.end && from[range.begin] == 0) range.begin++;
    while (range.begin < range.end && from[range.end - 1] == 0) range.end--;
    if (range.begin == range.end) return;
    const Range* taken = choose(state, range);
    for (int action = 0; action < sizes_.actions; action++) {
      if (!taken[action].end) continue;
      set_shares(state, action, from, taken[action]);
      const int64_t first = (int64_t(state) * sizes_.actions + action) * sizes_.outcomes;
      const int32_t* next_state = at<int32_t>(call_.next_state, step_) + first;
      const Real* probability = at<Real>(call_.probability, step_) + first;
      Real last_paid = NAN;  // Outcomes with the same reward move the marks alike.
      Range moved = {};
      for (int outcome = 0; outcome < sizes_.outcomes; outcome++) {
        const int to = next_state[outcome];
        if (probability[outcome] == 0) continue;
        if (!within(to, sizes_.states)) {
          error_ = kBadOutcome;
          continue;
        }
        Real paid = at<Real>(call_.reward, step_)[first + outcome];
        if (step_ == sizes_.horizon - 1) paid += static_cast<const Real*>(call_.at_horizon)[to];
        paid *= static_cast<const Real*>(call_.worth)[step_];
        if (paid != last_paid) moved = move(from, taken[action], last_paid = paid);
        add(row(~step_ & 1, to), ranges_[(~step_ & 1) * sizes_.states + to], down_, up_, moved, probability[outcome]);
      }
    }
  }

  // Sets entry_ to each mark's action or, if the policy randomises, to its cell. Gives the range of each action.
  const Range* choose(int state, Range range) {
    const int64_t index = int64_t(step_) * sizes_.states + state, first = index * call_.cells_of_policy;
    int32_t* __restrict entry = entry_;
    if (call_.origin) {
      const Real origin = static_cast<const Real*>(call_.origin)[index], last = call_.cells_of_policy - 1;
      const Real density = *static_cast<const Real*>(call_.density), *mark = mark_;
      for (int k = range.begin; k < range.end; k++)
        entry[k] = int32_t(lesser(greater((mark[k] - origin) * density, Real(0)), last));
    } else {
      for (int k = range.begin; k < range.end; k++) entry[k] = k;
    }
    Range* taken = ranges_ + 2 * sizes_.states;
    const bool randomises = call_.kind == CellCall::kProbabilities, wide = call_.kind == CellCall::kWide;
    for (int action = 0; action < sizes_.actions; action++) taken[action] = randomises ? range : Range{};
    for (int k = range.begin; k < range.end && !randomises; k++) {
      const int action = entry[k] = wide ? static_cast<const int32_t*>(call_.table)[first + entry[k]]
                                         : static_cast<const int8_t*>(call_.table)[first + entry[k]];
      if (!within(action, sizes_.actions)) continue;
      if (!taken[action].end) taken[action].begin = k;
      taken[action].end = k + 1;
    }
    return taken;
  }

  // Sets share_ to the probability of an action at each mark that holds mass.
  void set_shares(int state, int action, const Real* mass, Range range) {
    Real* __restrict share = share_;
    if (call_.kind == CellCall::kProbabilities) {
      const int64_t first = (int64_t(step_) * sizes_.states + state) * call_.cells_of_policy;
      const Real* table = static_cast<const Real*>(call_.table) + first * sizes_.actions + action;
      for (int k = range.begin; k < range.end; k++)
        share[k] = mass[k] > 0 ? greater(table[int64_t(entry_[k]) * sizes_.actions], Real(0)) : 0;
    } else {
      for (int k = range.begin; k < range.end; k++) share[k] = Real(int(mass[k] > 0) & int(entry_[k] == action));
    }
  }

  // The last mark of the next step that is at most `sum`, short of the very last.
  int find(Real sum) const {
    int low = 0, high = call_.marks - 1;
    while (high - low > 1) (next_[(low + high) / 2] <= sum ? low : high) = (low + high) / 2;
    return low;
  }

  // Fills down_ and up_ with the parts of the shares that go to the mark below and above the sum. Gives their range.
  Range move(const Real* from, Range taken, Real paid) {
    const int begin = find(mark_[taken.begin] + paid), last = greater(find(mark_[taken.end - 1] + paid), begin);
    clear(down_, begin, last + 2 + kChunk), clear(up_, begin, last + 2 + kChunk);
    for (int k = taken.begin, j = begin; k < taken.end;) {
      if (share_[k] == 0) {
        k++;
        continue;
      }
      while (j < last && next_[j + 1] <= mark_[k] + paid) j++;
      unsigned apart = ~0u << lesser(kChunk, lesser(taken.end - k, last + 1 - j));
      for (int lane = 0; lane < kChunk; lane += kLanes<Real>) {
        const Vector<Real> sum = load(mark_ + k + lane) + paid, none = {};
        Real off[kLanes<Real>];
        store(off, (load(next_ + j + lane) <= sum) & (sum < load(next_ + j + lane + 1)) ? none : none + 1);
        apart |= nonzero_lanes(off) << lane;
      }
      const int count = __builtin_ctz(apart & ~1u);  // The marks that move by as many places as the first.
      for (int lane = 0; lane < count; lane += kLanes<Real>) split(from, k + lane, j + lane, count - lane, paid);
      k += count, j += count - 1;
    }
    return {begin, last + 2};
  }

  // Moves `count` marks from k on, of at most a vector's worth, to the marks from j on and to those after them.
  void split(const Real* from, int k, int j, int count, Real paid) const {
    static constexpr Real kPlaces[kChunk] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Vector<Real> none = {}, low = load(next_ + j), gap = load(next_ + j + 1) - low;
    const Vector<Real> over = load(mark_ + k) - low + paid, share = load(kPlaces) < Real(count) ? load(share_ + k) : none;
    Vector<Real> chance = gap > 0 ? lesser(greater(over / gap, none), none + 1) : none;
    if (call_.exact) chance = chance > Real(0.5) ? none + 1 : none;
    const Vector<Real> mass = load(from + k), first = load(from + kFirst * stride_ + k);
    for (int side = 0; side < 2; side++) {
      const Vector<Real> weight = share * (side ? chance : 1 - chance), by = side ? over - gap : over;
      const Vector<Real> shifted = first + by * mass, second = load(from + kSecond * stride_ + k) + by * (first + shifted);
      const Vector<Real> parts[kFields] = {weight * mass, weight * shifted, weight * second,
                                           load(from + kBelow * stride_ + k) - by, load(from + kAbove * stride_ + k) + by};
      Real* to = side ? up_ + j + 1 : down_ + j;
      for (int field = 0; field < kFields; field++, to += stride_) {
        const Vector<Real> old = load(to);
        store(to, weight > 0 ? (field < kBelow ? old + parts[field] : greater(old, parts[field])) : old);
      }
    }
  }

  const CellCall call_;
  const Sizes sizes_;
  const int64_t stride_;
  Real* const rows_;
  Range* const ranges_;  // Of each state, at this step and the next, and then of each action.
  int32_t* const entry_;
  Real *const share_, *const mark_, *const next_, *const down_, *const up_;
  int step_;
  const char* error_ = nullptr;
};
