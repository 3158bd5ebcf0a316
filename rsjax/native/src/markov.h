// Optimistic value iteration. Its definition is rsjax.operators.markov.
//
// Only outcomes that have been seen cost anything, and a state is done at its first action that reaches the cap.

template <class Real>
class Markov {
 public:
  Markov(const MarkovCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        reader_(call.model, call.sizes, scratch),
        values_(take<Real>(scratch, 2 * int64_t(call.sizes.states))),
        q_(take<Real>(scratch, call.sizes.actions)),
        beta_(call.aversion ? -*static_cast<const Real*>(call.aversion) : 0) {}

  const char* run() {
    const int states = sizes_.states;
    memset(values_, 0, sizeof(Real) * 2 * states);
    for (step_ = sizes_.horizon - 1; step_ >= 0; step_--) {
      next_ = values_ + (~step_ & 1) * int64_t(states);
      reward_ = static_cast<const Real*>(call_.reward)[step_];
      low_ = static_cast<const Real*>(call_.low)[step_], high_ = static_cast<const Real*>(call_.high)[step_];
      extent_ = beta_ * (high_ - low_), full_move_ = -expm1(-fabs(extent_));
      for (int state = 0; state < states; state++) values_[(step_ & 1) * int64_t(states) + state] = back_up(state);
    }
    memcpy(call_.value, values_, sizeof(Real) * states);
    return reader_.error;
  }

 private:
  Real back_up(int state) {
    const int64_t pairs = int64_t(state) * sizes_.actions, index = int64_t(step_) * sizes_.states + state;
    const bool* allowed = at<bool>(call_.allowed, step_) + pairs;
    Real* q = call_.q ? static_cast<Real*>(call_.q) + index * sizes_.actions : q_;
    Real best = -INFINITY;
    int count = 0;
    for (; count < sizes_.actions && (best < high_ || call_.q); count++) {
      q[count] = allowed[count] ? lesser(estimate(pairs + count), high_) : Real(-INFINITY);
      best = greater(q[count], best);
    }
    const Real limit = -tie_limit(-best, Real(call_.tolerance), Real(call_.unit));
    int action = 0;
    while (action < count - 1 && !(q[action] >= limit)) action++;
    call_.actions[index] = action;
    return best;
  }

  Real target(const Outcome<Real>& seen) const { return reward_ + Real(call_.unit) * seen.shift + next_[seen.state]; }

  Real estimate(int64_t pair) {
    const Real bonus = at<Real>(call_.bonus, step_)[pair];
    if (bonus == INFINITY || (call_.aversion && bonus >= high_ - low_)) return high_;
    const int count = reader_.read(step_, pair);
    if (beta_ != 0) return entropic(count, bonus / double(high_ - low_));
    Real mean = 0;
    for (int i = 0; i < count; i++) mean += reader_.found[i].weight * target(reader_.found[i]);
    return mean + bonus;
  }

  // low + log(E exp(beta (target - low)) + share (exp(extent) - 1)) / beta.
  Real entropic(int count, double share) const {
    const Outcome<Real>* seen = reader_.found;
    auto exponent = [&](int i) { return beta_ * (double(target(seen[i])) - low_); };
    const double move = (beta_ > 0 ? share : -share) * full_move_, peak = greater(extent_, 0.0);
    if (fabs(extent_) < 1) {  // The expectation is near 1, and is known better by its distance from 1.
      double distance = share * expm1(extent_);
      for (int i = 0; i < count; i++) distance += seen[i].weight * expm1(exponent(i));
      return distance > -1 ? low_ + log1p(distance) / beta_ : high_;
    }
    double reference = move > 0 ? peak : -INFINITY;  // The largest exponent, so that nothing overflows.
    for (int i = 0; i < count; i++) reference = greater(reference, exponent(i));
    double sum = move == 0 ? 0 : move * exp(peak - reference);
    for (int i = 0; i < count; i++) sum += seen[i].weight * exp(exponent(i) - reference);
    return sum > 0 ? low_ + (reference + log(sum)) / beta_ : high_;
  }

  const MarkovCall call_;
  const Sizes sizes_;
  OutcomeReader<Real> reader_;
  Real *const values_, *const q_;
  const double beta_;

  // The step that is being backed up.
  int step_;
  const Real* next_;
  Real reward_, low_, high_;
  double extent_, full_move_;
};
