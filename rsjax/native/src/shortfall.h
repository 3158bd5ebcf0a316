// Backward induction on the expected shortfall. Its definition is rsjax.operators.shortfall.
//
// A state's values are 0 from some column on, which is called their end. An action's Q is a constant, minus its bonus,
// plus one term for each outcome that has been seen, and a term reaches only as far as its next state's end. The tail
// is the action with the least constant. Values are never negative, so the tail wins wherever its own terms have ended,
// and only the columns before that are computed. For a state with an untried action that is usually none.
//
// In a wide row one action usually wins a whole block of columns, and the others are read only at its two ends. No Q
// rises with the column, so each is at least its value at the right end. And up to the knee, where the first of their
// terms reaches 0, they are all concave, so each is at least its chord. A proper model has no knee, but there no Q
// falls by more than 1 a column.

template <class Real>
class Shortfall {
  using Reals = Vector<Real>;
  using Integers = decltype(Reals{} < Reals{});
  static constexpr int kVector = kLanes<Real>, kTile = 4 * kVector;
  static constexpr int kBlock = 128, kStrip = 32;  // A block is made of strips. Neither follows the vector's width.

  // It can be read from column -margin_ to column end + kTile.
  struct Row {
    const Real* value;
    int end, knee;
  };
  struct Term {
    const Real* source;
    Real weight;
    int reach;
  };
  struct Choice {
    Term *begin, *end;
    Real constant;
    int action, reach, knee;
  };

 public:
  Shortfall(const ShortfallCall& call, Scratch& scratch)
      : call_(call), sizes_(call.sizes), reader_(call.model, call.sizes, scratch), tolerance_(call.tolerance) {
    int widest = 0;
    for (int step = 0; step < sizes_.horizon; step++) {
      margin_ = greater(margin_, call.first[step + 1] - call.first[step]);
      widest = greater(widest, call.rules.widths[step]);
    }
    margin_ = whole_vectors(margin_);
    for (int i = 0; i < 2; i++) {
      buffers_[i] = take<Real>(scratch, sizes_.states * room(widest));
      rows_[i] = take<Row>(scratch, sizes_.states);
    }
    shared_ = take<Real>(scratch, room(0) + room(1 - call.first[sizes_.horizon]));
    terms_ = take<Term>(scratch, int64_t(sizes_.actions) * (call.model.radius.data ? 3 : 1) * sizes_.outcomes);
    choices_ = take<Choice>(scratch, sizes_.actions);
    tile_ = take<Real>(scratch, int64_t(sizes_.actions) * kTile);
    constants_ = take<Real>(scratch, int64_t(sizes_.states) * sizes_.actions);
    at_ends_ = take<Real>(scratch, 2 * sizes_.actions);
    by_state_ = take<Real>(scratch, sizes_.states);
    by_shift_ = take<Real>(scratch, call.model.span);
  }

  const char* run() {
    skipping_ = !call_.q && !has_negative_weight();
    zero_ = finish(shared_ + margin_, 0, 0);
    Real* last = shared_ + room(0) + margin_;
    const int end = -call_.first[sizes_.horizon];
    for (int column = 0; column < end; column++) last[column] = end - column;
    const Row terminal = finish(last, end, end);
    for (int state = 0; state < sizes_.states; state++) rows_[sizes_.horizon & 1][state] = terminal;

    const int64_t pairs = int64_t(sizes_.states) * sizes_.actions;
    for (step_ = sizes_.horizon - 1; step_ >= 0; step_--) {
      next_ = rows_[~step_ & 1];
      free_ = buffers_[step_ & 1];
      width_ = call_.rules.widths[step_];
      moved_ = call_.first[step_] - call_.first[step_ + 1];
      const uint8_t* allowed = at<uint8_t>(call_.allowed, step_);
      const Real* bonus = at<Real>(call_.bonus, step_);
      for (int64_t pair = 0; pair < pairs; pair++) {
        const Real constant = -bonus[pair];
        constants_[pair] = allowed[pair] ? constant : Real(INFINITY);
      }
      for (int state = 0; state < sizes_.states; state++) rows_[step_ & 1][state] = back_up(state);
    }

    Real* expected = static_cast<Real*>(call_.expected);
    memset(expected, 0, sizeof(Real) * width_);
    for (int state = 0; state < sizes_.states; state++) {
      const Real start = static_cast<const Real*>(call_.start)[state];
      const Row row = rows_[0][state];
      if (start != 0)
        for (int column = 0; column < row.end; column++) expected[column] += start * row.value[column];
    }
    return reader_.error;
  }

 private:
  static int whole_vectors(int columns) { return (columns + kVector - 1) / kVector * kVector; }
  int64_t room(int columns) const { return int64_t(margin_) + whole_vectors(columns) + kTile; }

  bool has_negative_weight() const {
    if (call_.model.counted) return false;
    const int64_t count = call_.model.weight.stride * (sizes_.horizon - 1) +
                          int64_t(sizes_.states) * sizes_.actions * sizes_.outcomes;
    int negative = 0;
    for (int64_t i = 0; i < count; i++) negative |= at<Real>(call_.model.weight, 0)[i] < 0;
    return negative;
  }

  // Writes the zeros after a row's end, and the margin before its first column.
  Row finish(Real* value, int end, int knee) const {
    for (int column = 0; column < kTile; column += kVector) store(value + end + column, Reals{});
    const Real edge = value[0], slope = call_.proper;
    for (int column = -margin_; column < 0; column++) value[column] = edge - slope * column;
    return {value, end || call_.proper ? end : -margin_, call_.proper ? -margin_ : lesser(knee, end - 1)};
  }

  Row back_up(int state) {
    const int actions = sizes_.actions;
    const int64_t pairs = int64_t(state) * actions, index = int64_t(step_) * sizes_.states + state;
    const Real* constant = constants_ + pairs;
    Real least = constant[0];
    for (int action = 1; action < actions; action++) least = lesser(constant[action], least);
    const Real limit = tie_limit(least, tolerance_, Real(1));
    int tail = 0;
    for (int action = 0, before = 1; action < actions - 1; action++) tail += before &= constant[action] > limit;
    call_.rules.tails[index] = tail;

    unused_ = terms_;
    const Choice of_tail = choice(pairs + tail, tail);
    const bool tail_wins = skipping_ && of_tail.constant == least && least <= 0;
    const int columns = call_.rules.ends[index] = tail_wins ? lesser(of_tail.reach, width_) : width_;
    if (columns == 0) return zero_;

    // An action cannot win after one that has no terms and no greater constant.
    int count = 0, knee = columns;
    Real bar = INFINITY;
    for (int action = 0; action < actions; action++) {
      if (constant[action] >= bar) continue;
      choices_[count] = action == tail ? of_tail : choice(pairs + action, action);
      if (skipping_ && choices_[count].reach == 0) bar = constant[action];
      knee = lesser(knee, choices_[count++].knee);
    }
    if (call_.q)
      for (int64_t i = 0; i < int64_t(actions) * width_; i++) q_row(state, 0)[i] = INFINITY;

    Real* value = free_ + margin_;
    const bool bounding = skipping_ && columns * (count - 1.0) > 4 * kBlock;
    // A block that one action wins is followed by a longer one. Where that is in doubt, two strips are done in full.
    for (int column = 0, block = 2 * kBlock; column < columns;) {
      const int ahead = (knee - column >= kStrip ? knee : columns) - column;
      int stop = columns;
      if (bounding && ahead >= kStrip) {
        stop = column + lesser(ahead / kStrip * kStrip, block);
        column = while_one_wins(state, count, column, stop, stop <= knee, value);
        block = column == stop ? lesser(2 * block, 1 << 20) : kBlock;
        stop = lesser(stop, column + 2 * kStrip);
      }
      for (; stop - column > 3 * kVector; column += kTile) minimise<4>(state, count, column, value);
      if (stop - column > kVector) minimise<2>(state, count, column, value), column += 2 * kVector;
      if (stop > column) minimise<1>(state, count, column, value), column += kVector;
    }

    int end = whole_vectors(columns);
    while (end && !nonzero_lanes(value + end - kVector)) end -= kVector;
    if (end == 0) return zero_;
    end = lesser(end - kVector + 32 - __builtin_clz(nonzero_lanes(value + end - kVector)), columns);
    free_ += room(end);
    return finish(value, end, knee);
  }

  RSJAX_INLINE Choice choice(int64_t pair, int action) {
    Choice made = {unused_, unused_, constants_[pair], action, 0, INT32_MAX};
    if (call_.model.radius.data) {
      add_optimistic_terms(made, reader_.read(step_, pair), at<Real>(call_.model.radius, step_)[pair]);
    } else {
      auto add = [&](Outcome<Real> seen) RSJAX_INLINE { add_term(made, next_[seen.state], seen.shift, seen.weight); };
      reader_.for_each(step_, pair, add);
    }
    unused_ = made.end;
    return made;
  }

  RSJAX_INLINE void add_term(Choice& made, Row next, int shift, Real weight) {
    const int reach = next.end - shift - moved_;
    const int counts = (reach > 0) & (weight != 0);  // A branch on this would often be mispredicted.
    *made.end = {next.value + shift + moved_, weight, reach}, made.end += counts;
    made.reach = greater(made.reach, reach * counts);
    made.knee = lesser(made.knee, (next.knee - shift - moved_) * counts + INT32_MAX * !counts);
  }

  // The model of rsjax.operators.optimistic_models. The absorbing state's values are 0 in the window, so the mass that
  // goes there with the highest reward needs no term.
  void add_optimistic_terms(Choice& made, int count, Real radius) {
    const Outcome<Real>*begin = reader_.found, *end = begin + count;
    int lowest = call_.model.span, highest = -1;
    for (auto seen = begin; seen < end; seen++) {
      by_state_[seen->state] += seen->weight, by_shift_[seen->shift] += seen->weight;
      lowest = lesser(lowest, seen->shift), highest = greater(highest, seen->shift);
    }
    auto share_kept = [radius](Real mass, Real up_to) { return lesser(greater(up_to - radius, Real(0)), mass) / mass; };
    int whole = lowest;  // Rewards from this one on keep all their mass.
    for (Real up_to = 0; whole <= highest && up_to < radius; whole++)
      if (Real& mass = by_shift_[whole]; mass > 0) up_to += mass, mass = share_kept(mass, up_to);
    for (auto seen = begin; seen < end; seen++) {
      const Real stays = share_kept(by_state_[seen->state], by_state_[seen->state]);
      const Real keeps = seen->shift < whole ? by_shift_[seen->shift] : 1;
      add_term(made, next_[seen->state], seen->shift, seen->weight * stays * keeps);
      add_term(made, next_[seen->state], call_.top[step_], seen->weight * stays * (1 - keeps));
      add_term(made, zero_, seen->shift, seen->weight * (1 - stays) * keeps);
    }
    for (auto seen = begin; seen < end; seen++) by_state_[seen->state] = by_shift_[seen->shift] = 0;
  }

  Real q_at(const Choice& choice, int column) const {
    Real q = choice.constant;
    for (const Term* term = choice.begin; term < choice.end; term++)
      if (column < term->reach) q += term->weight * term->source[column];
    return q;
  }

  template <int Vectors>
  static void evaluate(const Choice& choice, int column, Reals (&q)[Vectors]) {
    for (Reals& part : q) part = choice.constant - Reals{};
    for (const Term* term = choice.begin; term < choice.end; term++)
      if (column < term->reach)
        for (int v = 0; v < Vectors; v++) q[v] += term->weight * load(term->source + column + v * kVector);
  }

  // Writes the values and actions of a block for as long as the best action of its first column is sure to win, and
  // returns the first column that is left.
  int while_one_wins(int state, int count, int first, int stop, bool concave, Real* value) {
    Real *left = at_ends_, *right = at_ends_ + count;
    int best = 0;
    for (int i = 0; i < count; i++) {
      left[i] = q_at(choices_[i], first), right[i] = q_at(choices_[i], stop);
      best = left[i] < left[best] ? i : best;
    }
    Real from = FLT_MAX, to = FLT_MAX;  // A line that the others never go below. Earlier ones must not even tie.
    for (int i = 0; i < count; i++) {
      if (i == best) continue;
      const Real slack = i < best ? -2 * tolerance_ : 0;
      const bool steep = call_.proper && 2 * (left[i] - right[i]) > stop - first;
      from = lesser(from, tie_limit(concave || steep ? left[i] : right[i], slack, Real(1)));
      to = lesser(to, tie_limit(steep ? left[i] - (stop - first) : right[i], slack, Real(1)));
    }
    if (left[best] > from) return first;

    constexpr int kVectors = kStrip < kTile ? kStrip / kVector : 4;
    const Choice choice = choices_[best];
    const Real slope = (from - to) / (stop - first);
    Reals distance;
    for (int lane = 0; lane < kVector; lane++) distance[lane] = -lane;
    distance += Real(stop - first);
    int strip = first;
    for (; strip < stop; strip += kStrip) {
      Reals excess = {};
      for (int column = strip; column < strip + kStrip; column += kVectors * kVector) {
        Reals q[kVectors];
        evaluate(choice, column, q);
        for (int v = 0; v < kVectors; v++, distance -= kVector) {
          excess = greater(excess, q[v] - (to + slope * distance));
          store(value + column + v * kVector, greater(q[v], Reals{}));
        }
      }
      Real lanes[kVector];
      if (store(lanes, excess); nonzero_lanes(lanes)) break;
    }
    const int64_t row = int64_t(state) * width_;
    void* table = call_.rules.rows[step_];
    if (!call_.rules.wide) memset(static_cast<int8_t*>(table) + row + first, choice.action, strip - first);
    else for (int column = first; column < strip; column++) static_cast<int32_t*>(table)[row + column] = choice.action;
    return strip;
  }

  // The values and actions of this many vectors of columns.
  template <int Vectors>
  void minimise(int state, int count, int column, Real* value) {
    Reals least[Vectors];
    for (Reals& part : least) part = Reals{} + Real(INFINITY);
    for (int i = 0; i < count; i++) {
      Reals q[Vectors];
      evaluate(choices_[i], column, q);
      for (int v = 0; v < Vectors; v++) least[v] = lesser(q[v], least[v]), store(tile_ + i * kTile + v * kVector, q[v]);
    }
    Reals limit[Vectors];
    Integers best[Vectors];
    for (int v = 0; v < Vectors; v++) {
      store(value + column + v * kVector, greater(least[v], Reals{}));
      limit[v] = tie_limit(least[v], tolerance_, Real(1)), best[v] = Integers{};
    }
    for (int i = count - 1; i >= 0; i--) {
      const Integers action = Integers{} + choices_[i].action;
      for (int v = 0; v < Vectors; v++) best[v] = load(tile_ + i * kTile + v * kVector) <= limit[v] ? action : best[v];
    }
    for (int v = 0; v < Vectors; v++) write_actions(state, column + v * kVector, best[v]);
    for (int i = 0; call_.q && i < count; i++)
      memcpy(q_row(state, choices_[i].action) + column, tile_ + i * kTile,
             sizeof(Real) * lesser(Vectors * kVector, width_ - column));
  }

  void write_actions(int state, int column, Integers best) const {
    if (call_.rules.wide) write_as<int32_t>(int64_t(state) * width_ + column, best);
    else write_as<int8_t>(int64_t(state) * width_ + column, best);
  }

  // A vector may run over into the rows of later states, which are written afterwards.
  template <class Action>
  void write_as(int64_t index, Integers best) const {
    const auto actions = narrowed<Action>(best);
    Action* to = static_cast<Action*>(call_.rules.rows[step_]) + index;
    const int64_t left = int64_t(sizes_.states) * width_ - index;
    if (left >= kVector) memcpy(to, &actions, sizeof actions);
    else memcpy(to, &actions, sizeof(Action) * left);
  }

  Real* q_row(int state, int action) const {
    return static_cast<Real*>(call_.q[step_]) + (int64_t(state) * sizes_.actions + action) * width_;
  }

  const ShortfallCall call_;
  const Sizes sizes_;
  OutcomeReader<Real> reader_;
  const Real tolerance_;
  int margin_ = 0;
  bool skipping_;
  Real *buffers_[2], *shared_, *tile_, *constants_, *at_ends_;
  Real *by_state_, *by_shift_;  // They are all 0 between uses.
  Row *rows_[2], zero_;
  Term *terms_, *unused_;
  Choice* choices_;

  // The step that is being backed up. Its column c is column c + moved_ of the next step.
  int step_, width_ = 0, moved_;
  const Row* next_;
  Real* free_;
};
