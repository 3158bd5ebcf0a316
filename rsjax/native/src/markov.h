// Optimistic value iteration. Its definition is rsjax.operators.markov.
//
// Only outcomes that have been seen cost anything, and a state is done at its first action that reaches the cap.
// A model with a radius is backed up as in `moved_mass_iteration`.

template <class Real>
class Markov {
  // An outcome as its r + V(s').
  struct Atom {
    Real target, weight;
    int column;
  };
  // The last exponential that a column needed. Where a column is one outcome, every pair of a step needs the same.
  struct Power {
    double exponent, value;
  };

 public:
  Markov(const MarkovCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        reader_(call.model, call.sizes, scratch),
        values_(take<Real>(scratch, 2 * int64_t(call.sizes.states))),
        q_(take<Real>(scratch, call.sizes.actions)),
        atoms_(take<Atom>(scratch, 2 * int64_t(call.sizes.outcomes) + 1)),
        powers_(take<Power>(scratch, call.sizes.outcomes + 1)),
        beta_(call.aversion ? -*static_cast<const Real*>(call.aversion) : 0) {}

  const char* run() {
    const int states = sizes_.states;
    memset(values_, 0, sizeof(Real) * 2 * states);
    for (step_ = sizes_.horizon - 1; step_ >= 0; step_--) {
      next_ = values_ + (~step_ & 1) * int64_t(states);
      reward_ = static_cast<const Real*>(call_.reward)[step_];
      low_ = static_cast<const Real*>(call_.low)[step_], high_ = static_cast<const Real*>(call_.high)[step_];
      if (call_.model.radius.data) {
        Real least = next_[0], most = least;
        for (int state = 0; state < states; state++)
          least = lesser(least, next_[state]), most = greater(most, next_[state]);
        low_ = reward_ + least, high_ += most;
      }
      for (int column = 0; column <= sizes_.outcomes; column++) powers_[column].exponent = NAN;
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

  Real estimate(int64_t pair) {
    const Real bonus = at<Real>(call_.bonus, step_)[pair];
    const Real radius = call_.model.radius.data ? at<Real>(call_.model.radius, step_)[pair] : 0;
    if (bonus == INFINITY || radius >= 1 || (call_.aversion && bonus >= high_ - low_)) return high_;
    int count = 0;
    reader_.for_each(step_, pair, [&, reward = reward_, unit = Real(call_.unit)](Outcome<Real> seen) {
      atoms_[count++] = {reward + unit * seen.shift + next_[seen.state], seen.weight, seen.column};
    });
    if (radius > 0) count = take_lowest(count, radius), atoms_[count++] = {high_, radius, sizes_.outcomes};
    if (beta_ != 0) return entropic(count, bonus / double(high_ - low_));
    Real mean = 0;
    for (int i = 0; i < count; i++) mean += atoms_[i].weight * atoms_[i].target;
    return mean + bonus;
  }

  // Takes this mass off the lowest atoms, and returns how many are left. It finds the cut by selection, with no sort.
  int take_lowest(int count, Real mass) {
    Atom* open = atoms_ + count;  // Those that may still be at the cut.
    memcpy(open, atoms_, sizeof(Atom) * count);
    Real cut = 0, share = 0;
    for (int size = count, kept; size; size = kept) {
      Real below = 0, equal = 0;
      cut = open[size / 2].target, kept = 0;
      for (int i = 0; i < size; i++)
        below += open[i].weight * (open[i].target < cut), equal += open[i].weight * (open[i].target == cut);
      share = 1 - greater(mass - below, Real(0)) / equal;
      if (mass >= below && share >= 0) break;
      const Real side = mass < below ? -1 : 1;
      if (side > 0) mass -= below + equal;
      for (int i = 0; i < size; i++) open[kept] = open[i], kept += side * open[i].target > side * cut;
    }
    int left = 0;
    for (int i = 0; i < count; i++) {
      Atom atom = atoms_[i];
      atom.weight *= atom.target == cut ? share : atom.target > cut;
      atoms_[left] = atom, left += atom.weight > 0;
    }
    return left;
  }

  // low + log(E exp(beta (target - low)) + share (exp(extent) - 1)) / beta.
  Real entropic(int count, double share) const {
    auto exponent = [&](int i) { return beta_ * (double(atoms_[i].target) - low_); };
    auto mean_of = [&](double (*function)(double), double reference) {
      double sum = 0;
      for (int i = 0; i < count; i++) {
        Power& power = powers_[atoms_[i].column];
        if (const double x = exponent(i) - reference; x != power.exponent) power = {x, function(x)};
        sum += atoms_[i].weight * power.value;
      }
      return sum;
    };
    if (fabs(extent_) < 1) {  // The expectation is near 1, and is known better by its distance from 1.
      const double distance = mean_of(expm1, 0) + (share == 0 ? 0 : share * expm1(extent_));
      return distance > -1 ? low_ + log1p(distance) / beta_ : high_;
    }
    const double move = (beta_ > 0 ? share : -share) * full_move_, peak = greater(extent_, 0.0);
    double reference = move > 0 ? peak : -INFINITY;  // Near the largest exponent, so that nothing overflows.
    for (int i = 0; i < count; i++) reference = greater(reference, exponent(i));
    reference = 256 * trunc(reference / 256);  // Most pairs then share it.
    const double sum = mean_of(exp, reference) + (move == 0 ? 0 : move * exp(peak - reference));
    return sum > 0 ? low_ + (reference + log(sum)) / beta_ : high_;
  }

  const MarkovCall call_;
  const Sizes sizes_;
  OutcomeReader<Real> reader_;
  Real *const values_, *const q_;
  Atom* const atoms_;
  Power* const powers_;
  const double beta_;

  // The step that is being backed up.
  int step_;
  const Real* next_;
  Real reward_, low_, high_;
  double extent_, full_move_;
};
