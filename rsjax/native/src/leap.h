// Drawing many episodes at once, and adding up their outcomes. The definitions are rsjax.operators.binomial,
// rsjax.operators.leap and rsjax.operators.statistics.counts.tally. Only the groups that hold episodes cost anything.
#include <math.h>

#include <algorithm>
#include <vector>

namespace rsjax {
namespace {
namespace leaping {
#include "common.h"

struct Words {
  uint32_t first, second;
};

[[gnu::always_inline]] inline Words hashed(Words key, uint32_t x, uint32_t y) {
  constexpr int kTurns[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  x += keys[0], y += keys[1];
#pragma GCC unroll 20
  for (int round = 0; round < 20; round++) {
    x += y, y = (y << kTurns[round % 8] | y >> (32 - kTurns[round % 8])) ^ x;
    if (round % 4 == 3) x += keys[(round / 4 + 1) % 3], y += keys[(round / 4 + 2) % 3] + round / 4 + 1;
  }
  return {x, y};
}

// The draws of one row.
struct Draws {
  Words key;
  uint32_t row;

  double share(uint32_t boundary, double n, double own, double other) const {
    if (own == 0 || other == 0) return own == 0 ? 0 : n;
    const double p = lesser(own, other) / (own + other);
    const double k = n * p < 10 ? by_inversion(n, p, uniform(boundary, 0)) : by_rejection(n, p, boundary);
    return own <= other ? k : n - k;
  }

  double uniform(uint32_t boundary, uint32_t index) const {
    const Words bits = hashed(key, row, boundary << 8 | index);
    return (int64_t(uint64_t(bits.first) << 20 | bits.second >> 12) + 0.5) * 0x1p-52;
  }

  static double by_inversion(double n, double p, double left) {
    if (left <= 1 - n * p) return 0;  // That is at most the chance of 0.
    if (n == 1) return 1;
    double k = 0;
    for (double chance = exp(n * log1p(-p)); left > chance && k < n && chance > 1e-20; k++)
      left -= chance, chance *= (n - k) / (k + 1) * (p / (1 - p));
    return k;
  }

  double by_rejection(double n, double p, uint32_t boundary) const {
    const double variance = n * p * (1 - p), deviation = sqrt(variance), b = 1.15 + 2.53 * deviation;
    const double a = -0.0873 + 0.0248 * b + 0.01 * p, sure = 0.92 - 4.2 / b, mode = int64_t((n + 1) * p);
    for (int turn = 0; turn < 127; turn++) {
      double v = uniform(boundary, 2 * turn), u = v / sure - 0.43;
      if (v > 0.86 * sure) {
        const double other = uniform(boundary, 2 * turn + 1), edge = v / sure - 0.93;
        u = v >= sure ? other - 0.5 : copysign(0.5, edge) - edge, v = v >= sure ? v : other * sure;
      } else {
        v = 0;
      }
      const double margin = 0.5 - fabs(u), d = floor((2 * a / margin + b) * u + (n * p - mode + 0.5)), k = mode + d;
      if (!(k >= 0 && k <= n)) continue;
      if (v == 0) return k;
      const double height = log(v * (2.83 + 5.1 / b) * deviation / (a / (margin * margin) + b));
      // The logarithm of the ratio is within `slack` of the normal distribution's, which mostly decides.
      const double far = fabs(d) / variance, gap = height + fabs(d) * far / 2;
      const double slack = far * (((fabs(d) / 3 + 0.625) * fabs(d) + 1. / 6) / variance + 0.5);
      if (fabs(d) > 20 && fabs(d) < variance / 2 - 1 && fabs(gap) > slack) {
        if (gap < 0) return k;
        continue;
      }
      const double log_ratio = (n - mode + 0.5) * log1p(d / (n - k + 1)) - (mode + 0.5) * log1p(d / (mode + 1)) +
                               d * log(p / (1 - p) * (n - k + 1) / (k + 1)) +
                               (stirling(mode) + stirling(n - mode) - stirling(k) - stirling(n - k));
      if (height <= log_ratio) return k;
    }
    return mode;
  }

  static double stirling(double k) {
    if (k < 10) return log(tgamma(k + 1)) - (k + 0.5) * log(k + 1) + (k + 1) - 0.5 * log(2 * M_PI);
    const double x = 1 / (k + 1);
    return x * (1. / 12 - x * x * (1. / 360 - x * x * (1. / 1260 - x * x / 1680)));
  }
};

// Multinomial draws. Node i of the tree holds the sum of the nodes 2i and 2i + 1, and the leaves are the categories.
class Tree {
 public:
  Tree(int size, Scratch& scratch) : size_(size) {
    while (leaves_ < size) leaves_ *= 2;
    mass_ = take<double>(scratch, 2 * leaves_, true);
    std::fill_n(mass_, 2 * leaves_, 0.0);
  }

  // Calls give(category, count) for each category that occurs.
  template <class Probability, class Give>
  void split(Draws draws, double n, Probability probability, Give give) {
    for (int i = 0; i < size_; i++) mass_[leaves_ + i] = probability(i);
    for (int i = leaves_ - 1; i > 0; i--) mass_[i] = mass_[2 * i] + mass_[2 * i + 1];
    if (mass_[1] > 0) descend(draws, 1, leaves_, n, give);
  }

 private:
  template <class Give>
  void descend(Draws draws, int node, int width, double n, Give& give) const {
    if (n <= 0) return;
    if (width == 1) return give(node - leaves_, n);
    const double kept = draws.share(node * width - leaves_ + width / 2, n, mass_[2 * node], mass_[2 * node + 1]);
    descend(draws, 2 * node, width / 2, kept, give), descend(draws, 2 * node + 1, width / 2, n - kept, give);
  }

  int size_, leaves_ = 1;
  double* mass_;
};

struct LeapCall {
  Sizes sizes;
  World world;
  Rules rules;  // With `randomised`, a row has A probabilities for each column.
  const int32_t *offset, *top;
  bool randomised, exact;
  int marks, levels, counted_levels;
  Words key;
  const void *episodes, *mark, *worth, *origin, *density;  // Without marks, the policy reads the level.
  ByStep reward;
  void* counts;
};

template <class Real>
class Leap {
  struct Group {
    int state, mark, level;
    double n;
  };

 public:
  Leap(const LeapCall& call, Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        starts_(sizes_.states, scratch),
        branches_(sizes_.outcomes * (call.randomised ? sizes_.actions : 1), scratch),
        position_(take<uint32_t>(scratch, index({sizes_.states, 0, 0, 0}), true)) {}

  const char* run() {
    const int64_t entries = int64_t(sizes_.states) * sizes_.actions * sizes_.outcomes * call_.counted_levels;
    starts_.split(
        {hashed(call_.key, 0, 2), 0}, *real(call_.episodes), [&](int state) { return real(call_.world.start)[state]; },
        [&](int state, double n) { join({state, 0, 0, n}); });
    for (step_ = 0; step_ < sizes_.horizon; step_++) {
      outcome_key_ = hashed(call_.key, step_, 0), mark_key_ = hashed(call_.key, step_, 1);
      counts_ = static_cast<Real*>(call_.counts) + step_ * entries;
      std::fill_n(counts_, entries, Real(0));
      std::swap(groups_, after_);
      after_.clear();
      for (const Group& group : groups_) move(group);
    }
    return error_;
  }

 private:
  static const Real* real(const void* data) { return static_cast<const Real*>(data); }
  uint32_t index(Group group) const { return (uint32_t(group.state) * call_.marks + group.mark) * call_.levels + group.level; }

  // A position counts only if the list has this very group there, so the positions are never cleared.
  void join(Group group) {
    if (group.n <= 0) return;
    uint32_t& position = position_[index(group)];
    if (position < after_.size() && index(after_[position]) == index(group)) after_[position].n += group.n;
    else position = after_.size(), after_.push_back(group);
  }

  void move(Group group) {
    int column = group.level;
    const int width = call_.rules.widths[step_] / (call_.randomised ? sizes_.actions : 1);
    const Real* marks = call_.mark ? real(call_.mark) + int64_t(step_) * call_.marks : nullptr;
    if (marks) column = group.mark;
    if (call_.origin) {
      const Real origin = real(call_.origin)[int64_t(step_) * sizes_.states + group.state];
      column = int(lesser(greater((marks[group.mark] - origin) * *real(call_.density), Real(0)), Real(width - 1)));
    }
    const Real* chances = nullptr;
    int action = 0;
    if (call_.randomised) {
      column = std::clamp<int64_t>(int64_t(column) + call_.offset[step_], 0, width - 1);
      chances = real(call_.rules.rows[step_]) + (int64_t(group.state) * width + column) * sizes_.actions;
    } else if (!within(action = Rule(call_.rules, call_.offset, sizes_.states, step_, group.state).action(column), sizes_.actions)) {
      return;
    }
    const int64_t first = (int64_t(group.state) * sizes_.actions + action) * sizes_.outcomes;
    const Real* probability = at<Real>(call_.world.probability, step_) + first;
    auto chance = [&](int i) { return chances ? greater(chances[i / sizes_.outcomes], Real(0)) * probability[i] : probability[i]; };
    branches_.split({outcome_key_, index(group)}, group.n, chance, [&](int branch, double n) {
      counts_[(first + branch) * call_.counted_levels + (call_.counted_levels > 1 ? group.level : 0)] += n;
      if (step_ + 1 == sizes_.horizon) return;
      const int state = at<int32_t>(call_.world.next_state, step_)[first + branch];
      const int shift = at<int32_t>(call_.world.shift, step_)[first + branch];
      if (!within(state, sizes_.states) || shift < 0) return void(error_ = kBadOutcome);
      const int level = lesser<int64_t>(int64_t(group.level) + shift, call_.top[step_ + 1]);
      if (!marks) return join({state, 0, level, n});
      const Real paid = real(call_.worth)[step_] * at<Real>(call_.reward, step_)[first + branch], *next = marks + call_.marks;
      const int below = std::upper_bound(next + 1, next + call_.marks - 1, marks[group.mark] + paid) - next - 1;
      const Real over = marks[group.mark] - next[below] + paid, gap = next[below + 1] - next[below];
      Real up = gap > 0 ? lesser(greater(over / gap, Real(0)), Real(1)) : 0;
      if (call_.exact) up = up > Real(0.5);
      const double raised = Draws{mark_key_, index(group)}.share(branch, n, up, 1 - up);
      join({state, below, level, n - raised}), join({state, below + 1, level, raised});
    });
  }

  const LeapCall call_;
  const Sizes sizes_;
  Tree starts_, branches_;
  std::vector<Group> groups_, after_;  // Those of this step and of the next.
  uint32_t* const position_;
  int step_;
  Words outcome_key_, mark_key_;
  Real* counts_;
  const char* error_ = nullptr;
};

ffi::Error leap(ffi::RemainingArgs arguments, ffi::RemainingRets results, int32_t levels, bool exact) {
  return for_each_run(arguments, results, 5, [&](Arrays arrays) {
    const PolicyInWorld given(arrays);
    const Sizes sizes = given.sizes;
    const Type real = given.real;
    LeapCall call = {};
    call.sizes = sizes, call.world = given.world, call.offset = given.offset(), call.levels = levels, call.exact = exact;
    call.randomised = given.blocks.type == real;
    call.rules = call.randomised ? Rules{given.blocks.rows.data(), given.blocks.widths.data(), {}, {}, {}} : given.rules();
    const uint32_t* key = arrays.argument("key").as<uint32_t>(Type::U32, {2});
    call.key = {key[0], key[1]};
    call.top = arrays.argument("top").as<int32_t>(Type::S32, {sizes.horizon});
    for (int step = 0; step < sizes.horizon; step++) {
      require(within(call.top[step], levels), "top", "is out of range");
      require(!call.randomised || call.rules.widths[step] % sizes.actions == 0, "a block of actions", "has the wrong shape");
    }
    call.episodes = arrays.argument("episodes").as(real, {});
    const Array marks = arrays.argument("marks");
    call.marks = marks.absent() ? 1 : marks.length(1);
    if (!marks.absent()) call.mark = marks.as(real, {sizes.horizon + 1, greater(call.marks, 2)});
    require(double(sizes.states) * call.marks * levels <= INT32_MAX, "marks", "has too many entries");
    call.reward = arrays.argument("reward").by_step(real, sizes, true);
    call.worth = arrays.argument("worth").as(real, {sizes.horizon});
    const Array origin = arrays.argument("origin"), density = arrays.argument("density"), counts = arrays.result("counts");
    if (call.mark && !origin.absent()) call.origin = origin.as(real, {sizes.horizon, sizes.states}), call.density = density.as(real, {});
    call.counted_levels = counts.length(4) > 1 ? levels : 1;
    call.counts = counts.as(real, {sizes.horizon, sizes.states, sizes.actions, sizes.outcomes, call.counted_levels});
    const Kernel<LeapCall> forms[2] = {run<Leap<float>>, run<Leap<double>>};
    execute(forms[real == Type::F64], call);
  });
}

template <class Real>
void tally_of(Arrays& arrays, const Array& counts, Type real) {
  const Array old_rewards = arrays.argument("reward"), rewards = arrays.argument("paid");
  const Array old_codes = arrays.argument("code"), table = arrays.result("sums");
  const Sizes sizes = {counts.length(0), counts.length(1), counts.length(2), counts.length(3)};
  const int64_t rows = table.length(0), parts = table.length(1), slots = table.length(2);
  const int64_t pairs = int64_t(sizes.states) * sizes.actions;
  const bool pooled = rows * parts == pairs, coded = !old_codes.absent(), paid = coded && !old_rewards.absent();
  require(pooled || rows * parts == sizes.horizon * pairs, "sums", "has the wrong shape");
  const ByStep count = counts.by_step(real, sizes, true), rewarded = paid ? rewards.by_step(real, sizes, true) : ByStep{};
  const ByStep outcomes = arrays.argument("outcome").by_step(Type::S32, sizes, true);
  Real* sums = table.as<Real>(real, {rows, parts, slots});
  int32_t* code = coded ? arrays.result("code").as<int32_t>(Type::S32, {rows, slots}) : nullptr;
  Real* reward = paid ? arrays.result("reward").as<Real>(real, {rows, slots}) : nullptr;
  std::fill_n(sums, rows * parts * slots, Real(0));
  if (coded) std::copy_n(old_codes.as<int32_t>(Type::S32, {rows, slots}), rows * slots, code);
  if (paid) std::copy_n(old_rewards.as<Real>(real, {rows, slots}), rows * slots, reward);
  for (int step = 0; step < sizes.horizon; step++)
    for (int64_t i = 0; i < pairs * sizes.outcomes; i++) {
      const Real amount = at<Real>(count, step)[i];
      if (amount == 0) continue;
      const Real gain = paid ? at<Real>(rewarded, step)[i] : 0;
      const int outcome = at<int32_t>(outcomes, step)[i];
      const int64_t pair = (pooled ? 0 : step * pairs) + i / sizes.outcomes, first = pair / parts * slots;
      auto taken = [&](int64_t at) { return code[at] >= 0 && (code[at] != outcome || (paid && reward[at] != gain)); };
      int64_t slot = coded ? 0 : outcome;
      while (coded && slot < slots && taken(first + slot)) slot++;
      require(within(slot, slots), "an outcome", "has no slot");
      sums[pair * slots + slot] += amount;
      if (coded) code[first + slot] = outcome;
      if (paid) reward[first + slot] = gain;
    }
}

ffi::Error tally(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return for_each_run(arguments, results, 3, [&](Arrays arrays) {
    const Array counts = arrays.argument("count");
    (counts.type() == Type::F64 ? tally_of<double> : tally_of<float>)(arrays, counts, real_type(counts));
  });
}

}  // namespace leaping
}  // namespace
}  // namespace rsjax

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_leap, rsjax::leaping::leap, rsjax::arrays().Attr<int32_t>("levels").Attr<bool>("exact"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(rsjax_tally, rsjax::leaping::tally, rsjax::arrays());
#pragma GCC visibility pop
