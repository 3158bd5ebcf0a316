// Playing an episode and counting it. Each step follows from the last, which XLA runs as several calls a step.
// Their definitions are rsjax.mdp.rollout and rsjax.operators.counts.

// The index that a uniform draw in [0, 1) picks. It never picks an entry of probability 0.
template <class Real>
int inverse_cdf(const Real* probability, int count, float draw) {
  Real total = 0, cumulative = 0;
  for (int i = 0; i < count; i++) total += probability[i];
  int index = 0;
  for (; index < count - 1; index++) {
    cumulative += probability[index];
    if (cumulative > draw * total || cumulative >= total) break;
  }
  return index;
}

template <class Real>
const char* rollout(const RolloutCall& call, Scratch&) {
  const Sizes sizes = call.sizes;
  auto draw = [&](uint32_t index) {  // An entry of jax.random.uniform, for which XLA would run a loop of 70 calls.
    const auto [high, low] = fold_in({call.key[0], call.key[1]}, index);
    return ((high ^ low) >> 9) * 0x1p-23f;
  };
  int state = call.states[0] = inverse_cdf(static_cast<const Real*>(call.world.start), sizes.states, draw(0));
  int level = call.levels[0] = 0;
  for (int step = 0; step < sizes.horizon; step++) {
    const int action = call.actions[step] = Rule(call.rules, call.offset, sizes.states, step, state).action(level);
    // An action out of range is played as the nearest one, as in XLA. The score of such a policy is NaN.
    int64_t entry = (int64_t(state) * sizes.actions + greater(0, lesser(action, sizes.actions - 1))) * sizes.outcomes;
    entry += inverse_cdf(at<Real>(call.world.probability, step) + entry, sizes.outcomes, draw(step + 1));
    const int shift = call.shifts[step] = at<int32_t>(call.world.shift, step)[entry];
    state = call.states[step + 1] = at<int32_t>(call.world.next_state, step)[entry];
    if (!within(state, sizes.states) || !within(shift, INT32_MAX - level)) return kBadOutcome;
    level = call.levels[step + 1] = level + shift;
  }
  return nullptr;
}

const char* count(const CountCall& call, Scratch&) {
  const Sizes sizes = call.sizes;
  for (int step = 0; step < sizes.horizon; step++) {
    const int state = call.states[step], next_state = call.states[step + 1], shift = call.shifts[step];
    if (!within(state, sizes.states) || !within(next_state, sizes.states) || !within(shift, call.span))
      return kBadOutcome;
    if (!within(call.actions[step], sizes.actions)) continue;
    const int64_t row = call.pooled ? state : int64_t(step) * sizes.states + state;
    const int64_t first = (row * sizes.actions + call.actions[step]) * sizes.outcomes;
    const int code = next_state * call.span + shift;
    int column = call.code ? 0 : code;
    if (call.code) {
      while (column < sizes.outcomes && call.code[first + column] >= 0 && call.code[first + column] != code) column++;
      if (column == sizes.outcomes) return "a state and action have more outcomes than the counts have columns";
      call.code[first + column] = code;
    }
    call.count[first + column]++;
  }
  return nullptr;
}
