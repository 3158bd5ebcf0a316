// Backward induction on the expected shortfall of the true rewards. Its definition is
// rsjax.operators.backward.on_grid. Only the outcomes that have been seen cost anything.

template <class Real>
class GridShortfall {
 public:
  GridShortfall(const GridCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        columns_(call.columns),
        stride_(3 * call.columns + 2),
        spacing_(*static_cast<const Real*>(call.spacing)),
        reader_(call.model, call.sizes, scratch),
        rows_(take<Real>(scratch, 2 * sizes_.states * stride_)),
        q_(take<Real>(scratch, int64_t(sizes_.actions + 1) * columns_)),
        best_(take<int32_t>(scratch, columns_)) {}

  const char* run() {
    const Real bend = *static_cast<const Real*>(call_.bend);
    for (int state = 0; state < sizes_.states; state++) {
      Real* value = row(sizes_.horizon, state);
      for (int j = 0; j < columns_; j++) value[j] = spacing_ * greater(bend - j, Real(0));
      extend(sizes_.horizon, state);
    }
    for (int step = sizes_.horizon - 1; step >= 0; step--)
      for (int state = 0; state < sizes_.states; state++) back_up(step, state), extend(step, state);
    for (int state = 0; state < sizes_.states; state++)
      memcpy(static_cast<Real*>(call_.value) + int64_t(state) * columns_, row(0, state), sizeof(Real) * columns_);
    return reader_.error;
  }

 private:
  // A state's values. They can be read from column -columns_ - 1 to column 2 * columns_.
  Real* row(int step, int state) const {
    return rows_ + ((step & 1) * int64_t(sizes_.states) + state) * stride_ + columns_ + 1;
  }

  Real of(const void* table, int step, int state) const {
    return static_cast<const Real*>(table)[int64_t(step) * sizes_.states + state];
  }

  // By how much the values fall in each column to the right of the last.
  Real fall(const Real* value) const {
    const Real slope = (value[columns_ - 1 - call_.tangent] - value[columns_ - 1]) / call_.tangent;
    return lesser(greater(slope, Real(0)), *static_cast<const Real*>(call_.steepest));
  }

  void extend(int step, int state) {
    Real* value = row(step, state);
    const Real first = value[0], last = value[columns_ - 1], up = spacing_, down = fall(value);
    for (int j = -columns_ - 1; j < 0; j++) value[j] = first - up * j;
    for (int j = 1; j <= columns_ + 1; j++) value[columns_ - 1 + j] = last - down * j;
  }

  void back_up(int step, int state) {
    const int columns = columns_;
    const int64_t pairs = int64_t(state) * sizes_.actions;
    const bool* allowed = at<bool>(call_.allowed, step) + pairs;
    const Real wanted = of(call_.centre, step, state) - static_cast<const Real*>(call_.highest)[step];
    const Real bend = *static_cast<const Real*>(call_.bend), tolerance = call_.tolerance, scale = spacing_;
    Real* __restrict least = q_ + int64_t(sizes_.actions) * columns;
    for (int j = 0; j < columns; j++) least[j] = INFINITY;
    for (int action = 0; action < sizes_.actions; action++) {
      if (!allowed[action]) continue;
      Real* __restrict q = q_ + int64_t(action) * columns;
      const int count = reader_.read(step, pairs + action);
      Real kept = 0;
      for (int i = 0; i < count; i++) kept += reader_.found[i].weight;
      for (int j = 0; j < columns; j++) q[j] = (1 - kept) * greater(wanted + (bend - j) * scale, Real(0));
      const Real* reward = at<Real>(call_.reward, step) + (pairs + action) * sizes_.outcomes;
      for (const Outcome<Real>* seen = reader_.found; seen < reader_.found + count; seen++) {
        const Real paid = static_cast<const Real*>(call_.worth)[step] * reward[seen->column];
        const Real move = paid + of(call_.centre, step + 1, seen->state) - of(call_.centre, step, state);
        add(q, step + 1, seen->state, move / spacing_, seen->weight);
      }
      const Real bonus = at<Real>(call_.bonus, step)[pairs + action];
      for (int j = 0; j < columns; j++) q[j] -= bonus, least[j] = lesser(q[j], least[j]);
    }
    Real* __restrict value = row(step, state);
    int32_t* __restrict best = best_;
    for (int j = 0; j < columns; j++) {
      value[j] = greater(least[j], Real(0));
      least[j] = tie_limit(least[j], tolerance, scale), best[j] = sizes_.actions - 1;
    }
    for (int action = sizes_.actions - 1; action >= 0; action--) {
      const Real* __restrict q = q_ + int64_t(action) * columns;
      if (allowed[action])
        for (int j = 0; j < columns; j++) best[j] = q[j] <= least[j] ? action : best[j];
    }
    const int64_t first = (int64_t(step) * sizes_.states + state) * columns;
    if (call_.wide) {
      memcpy(static_cast<int32_t*>(call_.actions) + first, best, sizeof(int32_t) * columns);
    } else {
      int8_t* __restrict to = static_cast<int8_t*>(call_.actions) + first;
      for (int j = 0; j < columns; j++) to[j] = best[j];
    }
  }

  // Adds `weight` times the values of a state, read `move` columns further on.
  void add(Real* __restrict q, int step, int state, Real move, Real weight) const {
    const int columns = columns_;
    const Real near = lesser(greater(move, Real(-columns)), Real(columns)), whole = floor(near), part = near - whole;
    const Real* value = row(step, state);
    const Real beyond = (near - move) * (move < 0 ? spacing_ : fall(value));
    const Real* __restrict cut = value + int(whole);
    for (int j = 0; j < columns; j++) q[j] += weight * greater(cut[j] + part * (cut[j + 1] - cut[j]) + beyond, Real(0));
  }

  const GridCall call_;
  const Sizes sizes_;
  const int columns_;
  const int64_t stride_;
  const Real spacing_;
  OutcomeReader<Real> reader_;
  Real *const rows_, *const q_;
  int32_t* const best_;
};
