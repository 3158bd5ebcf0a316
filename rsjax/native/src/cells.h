// The forward push of the true return through the marks of a counter. Its definition is
// rsjax.operators.forward.cells. Only the marks that hold mass, and the actions that are taken there, cost anything.

template <class Real>
class CellPush {
  // A row has these five arrays over the marks. The last two are maxima, and the others sums.
  enum { kMass, kFirst, kSecond, kBelow, kAbove, kFields };

  struct Range {
    int begin, end;  // Empty if end is 0.
  };

 public:
  CellPush(const CellCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        marks_(call.marks),
        rows_(take<Real>(scratch, (2 * int64_t(sizes_.states) + 1) * kFields * marks_)),
        ranges_(take<Range>(scratch, 2 * sizes_.states)),
        cell_(take<int32_t>(scratch, marks_)),
        share_(take<Real>(scratch, marks_)),
        moved_(row(2, 0)) {}

  // Ranges are cleared as they are read. A row is defined only within its range.
  const char* run() {
    for (int state = 0; state < sizes_.states; state++)
      if (const Real start = static_cast<const Real*>(call_.start)[state]; start != 0) {
        for (int field = 0; field < kFields; field++) row(0, state)[field * marks_] = field == kMass ? start : 0;
        ranges_[state] = {0, 1};
      }
    for (step_ = 0; step_ < sizes_.horizon; step_++)
      for (int state = 0; state < sizes_.states; state++) push(state);
    Real* result = static_cast<Real*>(call_.cells);
    Range whole = {0, marks_};
    clear(result, 0, marks_);
    for (int state = 0; state < sizes_.states; state++) {
      Range& range = ranges_[(step_ & 1) * sizes_.states + state];
      if (range.end) add(result, whole, row(step_ & 1, state), range, 1);
      range = {};
    }
    return error_;
  }

 private:
  Real* row(int side, int state) const { return rows_ + (int64_t(side) * sizes_.states + state) * kFields * marks_; }

  void clear(Real* to, int begin, int end) const {
    for (int field = 0; field < kFields; field++)
      for (int k = begin; k < end; k++) to[field * marks_ + k] = field < kBelow ? 0 : -INFINITY;
  }

  void add(Real* __restrict to, Range& held, const Real* __restrict from, Range range, Real chance) const {
    if (!held.end) held = {range.begin, range.begin};
    clear(to, range.begin, held.begin), clear(to, held.end, range.end);
    held = {lesser(held.begin, range.begin), greater(held.end, range.end)};
    for (int field = 0; field < kFields; field++, to += marks_, from += marks_)
      if (field < kBelow)
        for (int k = range.begin; k < range.end; k++) to[k] += chance * from[k];
      else
        for (int k = range.begin; k < range.end; k++) to[k] = greater(to[k], from[k]);
  }

  void push(int state) {
    const Range range = ranges_[(step_ & 1) * sizes_.states + state];
    ranges_[(step_ & 1) * sizes_.states + state] = {};
    if (!range.end) return;
    const int64_t index = int64_t(step_) * sizes_.states + state;
    const Real *from = row(step_ & 1, state), *mark = marks(step_);
    if (call_.origin) {
      const Real origin = static_cast<const Real*>(call_.origin)[index], last = call_.cells_of_policy - 1;
      const Real density = *static_cast<const Real*>(call_.density);
      for (int k = range.begin; k < range.end; k++)
        cell_[k] = int32_t(lesser(greater((mark[k] - origin) * density, Real(0)), last));
    } else {
      for (int k = range.begin; k < range.end; k++) cell_[k] = k;
    }
    for (int action = 0; action < sizes_.actions; action++) {
      Range taken = shares(index * call_.cells_of_policy, action, from, range);
      if (!taken.end) continue;
      const int64_t first = (int64_t(state) * sizes_.actions + action) * sizes_.outcomes;
      const int32_t* next_state = at<int32_t>(call_.next_state, step_) + first;
      const Real *probability = at<Real>(call_.probability, step_) + first, *reward = at<Real>(call_.reward, step_) + first;
      Real last_paid = NAN;  // Outcomes with the same reward move the marks alike.
      Range moved = {};
      for (int outcome = 0; outcome < sizes_.outcomes; outcome++) {
        if (probability[outcome] == 0) continue;
        const int to = next_state[outcome];
        if (!within(to, sizes_.states)) {
          error_ = kBadOutcome;
          continue;
        }
        const bool ends = step_ == sizes_.horizon - 1;
        const Real paid = static_cast<const Real*>(call_.worth)[step_] *
                          (reward[outcome] + (ends ? static_cast<const Real*>(call_.at_horizon)[to] : 0));
        if (paid != last_paid) moved = move(from, taken, last_paid = paid);
        add(row(~step_ & 1, to), ranges_[(~step_ & 1) * sizes_.states + to], moved_, moved, probability[outcome]);
      }
    }
  }

  // Sets share_ to the probability of an action at each mark that holds mass, and gives the range where that is not 0.
  Range shares(int64_t first, int action, const Real* mass, Range range) {
    Range taken = {};
    for (int k = range.begin; k < range.end; k++) {
      const int64_t entry = first + cell_[k];
      const Real share = call_.kind == CellCall::kProbabilities
                             ? static_cast<const Real*>(call_.table)[entry * sizes_.actions + action]
                         : call_.kind == CellCall::kWide ? static_cast<const int32_t*>(call_.table)[entry] == action
                                                         : static_cast<const int8_t*>(call_.table)[entry] == action;
      share_[k] = mass[k] > 0 && share > 0 ? share : 0;
      if (share_[k] != 0) taken = {taken.end ? taken.begin : k, k + 1};
    }
    return taken;
  }

  const Real* marks(int step) const { return static_cast<const Real*>(call_.mark) + int64_t(step) * marks_; }

  // The last mark of the next step that is at most `sum`, short of the very last.
  int find(Real sum) const {
    int low = 0, high = marks_ - 1;
    while (high - low > 1) (marks(step_ + 1)[(low + high) / 2] <= sum ? low : high) = (low + high) / 2;
    return low;
  }

  // Fills moved_ with what an action's shares become after this reward, and gives their range.
  Range move(const Real* __restrict from, Range taken, Real paid) {
    const Real *mark = marks(step_), *next = marks(step_ + 1);
    const int n = marks_, begin = find(mark[taken.begin] + paid), last = greater(find(mark[taken.end - 1] + paid), begin);
    Real* __restrict to = moved_;
    clear(to, begin, last + 2);
    for (int k = taken.begin, j = begin; k < taken.end; k++) {
      if (share_[k] == 0) continue;
      const Real sum = mark[k] + paid;
      while (j < last && next[j + 1] <= sum) j++;
      const Real gap = next[j + 1] - next[j], over = mark[k] - next[j] + paid;
      Real up = gap > 0 ? lesser(greater(over / gap, Real(0)), Real(1)) : 0;
      if (call_.exact) up = up > Real(0.5);
      const Real mass = from[k], first = from[kFirst * n + k], second = from[kSecond * n + k];
      for (int side = 0; side < 2; side++) {
        const Real weight = share_[k] * (side ? up : 1 - up), by = side ? over - gap : over;
        if (weight == 0) continue;
        Real* cell = to + j + side;
        const Real shifted = first + by * mass;
        cell[0] += weight * mass, cell[kFirst * n] += weight * shifted;
        cell[kSecond * n] += weight * (second + by * (first + shifted));
        cell[kBelow * n] = greater(cell[kBelow * n], from[kBelow * n + k] - by);
        cell[kAbove * n] = greater(cell[kAbove * n], from[kAbove * n + k] + by);
      }
    }
    return {begin, last + 2};
  }

  const CellCall call_;
  const Sizes sizes_;
  const int marks_;
  Real* const rows_;
  Range* const ranges_;
  int32_t* const cell_;
  Real *const share_, *const moved_;
  int step_;
  const char* error_ = nullptr;
};
