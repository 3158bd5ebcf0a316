// Vectors, random numbers, and the readers of models and policies that the kernels share.

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#define RSJAX_INLINE __attribute__((always_inline))

constexpr const char* kBadOutcome = "an outcome's next state or reward is out of range";

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
  // Unlike a memcpy, a store of this type is known to change nothing but numbers of type T.
  typedef T Unaligned __attribute__((vector_size(sizeof(T) * Lanes), aligned(sizeof(T))));
};
template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
template <class Real>
using Vector = typename VectorOf<Real, kLanes<Real>>::Type;

template <class Real>
Vector<Real> load(const Real* from) {
  return *reinterpret_cast<const typename VectorOf<Real, kLanes<Real>>::Unaligned*>(from);
}

template <class Real>
void store(Real* to, Vector<Real> vector) {
  *reinterpret_cast<typename VectorOf<Real, kLanes<Real>>::Unaligned*>(to) = vector;
}

// A vector of integers in a narrower type. The compiler has instructions for halving it, and takes other steps by lane.
template <class Narrow, class Integers>
auto narrowed(Integers wide) {
  constexpr int bytes = sizeof wide[0], lanes = sizeof wide / bytes;
  using Half = std::conditional_t<bytes == 8, int32_t, std::conditional_t<bytes == 4, int16_t, int8_t>>;
  if constexpr (bytes == sizeof(Narrow)) return wide;
  else return narrowed<Narrow>(__builtin_convertvector(wide, typename VectorOf<Half, lanes>::Type));
}

// A comparison's mask as a number. If GCC 12 joins the comparison with the widening, and keeps the result on the stack,
// the upper bits are whatever was there. The empty statement keeps the two apart.
template <class Mask>
unsigned bits_of(Mask mask) {
  asm("" : "+r"(mask));
  return mask;
}

// Bit i says whether from[i] is not 0, for one vector's worth of entries.
template <class Real>
unsigned nonzero_lanes(const Real* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Real) == 4) return bits_of(_mm512_cmp_ps_mask(load(from), _mm512_setzero_ps(), _CMP_NEQ_UQ));
  else return bits_of(_mm512_cmp_pd_mask(load(from), _mm512_setzero_pd(), _CMP_NEQ_UQ));
#elif defined(__AVX2__)
  if constexpr (sizeof(Real) == 4) return _mm256_movemask_ps((__m256)(load(from) != 0));
  else return _mm256_movemask_pd((__m256d)(load(from) != 0));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<Real>; lane++) bits |= unsigned(from[lane] != 0) << lane;
  return bits;
#endif
}

template <class T>
T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T greater(T a, T b) {
  return a > b ? a : b;
}

bool within(int64_t index, int64_t size) { return index >= 0 && index < size; }

template <class T>
const T* at(ByStep array, int step) {
  return array.data ? static_cast<const T*>(array.data) + step * array.stride : nullptr;
}

template <class T>
T* take(Scratch& scratch, int64_t count, bool raw = false) {
  return static_cast<T*>(scratch.take(&scratch, sizeof(T) * count, raw));
}

// Runs a kernel that is written as a class.
template <class Class, class Call>
const char* run(const Call& call, Scratch& scratch) {
  return Class(call, scratch).run();
}

// The most that a number may exceed `least` and still tie with it, as in rsjax.core.numerics.first_minimum.
template <class Number, class Real>
Number tie_limit(Number least, Real tolerance, Real scale) {
  return least + tolerance * (scale + greater(least, -least));
}

template <class Word>
struct Pair {
  Word high, low;
};
using Key = Pair<uint32_t>;

// jax.random.fold_in, which is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
template <class Word>
Pair<Word> fold_in(Key key, Word data) {
  constexpr int kTurns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t words[] = {key.high, key.low, key.high ^ key.low ^ 0x1BD11BDA};
  Word x = Word{} + words[0], y = data + words[1];
#pragma GCC unroll 5
  for (int i = 1; i <= 5; i++) {
    for (int turn : kTurns[~i & 1]) x += y, y = (y << turn | y >> (32 - turn)) ^ x;
    x += words[i % 3], y += words[(i + 1) % 3] + i;
  }
  return {x, y};
}

template <class Real>
struct Outcome {
  int state, shift, column;
  Real weight;
};

// Lists the outcomes of one (step, state, action) that have weight.
template <class Real>
class OutcomeReader {
 public:
  OutcomeReader(const Model& model, Sizes sizes, Scratch& scratch)
      : found(take<Outcome<Real>>(scratch, sizes.outcomes)),
        model_(model),
        sizes_(sizes),
        bits_(63 - __builtin_clz(model.span)),
        inverse_(((uint64_t(1) << bits_) - 1) / model.span + 1) {}

  // Calls `use` with each of them.
  template <class Use>
  RSJAX_INLINE void for_each(int step, int64_t pair, Use use) {
    if (model_.counted) for_each(at<int32_t>(model_.weight, step), step, pair, use);
    else for_each(at<Real>(model_.weight, step), step, pair, use);
  }

  // Fills `found`, and returns how many there are.
  int read(int step, int64_t pair) {
    int count = 0;
    for_each(step, pair, [&](Outcome<Real> seen) { found[count++] = seen; });
    return count;
  }

  Outcome<Real>* const found;
  const char* error = nullptr;

 private:
  template <class Weight, class Use>
  RSJAX_INLINE void for_each(const Weight* weights, int step, int64_t pair, Use use) {
    const int32_t* codes = at<int32_t>(model_.code, step);
    const Real divisor = model_.divisor.data ? at<Real>(model_.divisor, step)[pair] : 1;
    const int64_t first = pair * sizes_.outcomes;
    const int span = model_.span, columns = sizes_.outcomes, most = sizes_.states * span;
    auto take_in = [&](int column) RSJAX_INLINE {
      const int code = codes ? codes[first + column] : column, state = code * inverse_ >> bits_;
      if (within(code, most)) use({state, code - state * span, column, Real(weights[first + column]) / divisor});
      else error = kBadOutcome;
    };
    int column = 0;
    for (; column + kLanes<Real> <= columns; column += kLanes<Real>) {
      Real part[kLanes<Real>];
      for (int lane = 0; lane < kLanes<Real>; lane++) part[lane] = weights[first + column + lane];
      for (unsigned lanes = nonzero_lanes(part); lanes; lanes &= lanes - 1) take_in(column + __builtin_ctz(lanes));
    }
    for (; column < columns; column++)
      if (weights[first + column] != 0) take_in(column);
  }

  const Model model_;
  const Sizes sizes_;
  const int bits_;  // With these two, a code is divided by the span in one multiplication.
  const uint64_t inverse_;
};

// One state's decision rule at one step.
class Rule {
 public:
  Rule(const Rules& rules, const int32_t* offset, int states, int step, int state)
      : row_(rules.rows[step]), wide_(rules.wide), width_(rules.widths[step]), offset_(offset[step]) {
    const int64_t index = int64_t(step) * states + state;
    first_ = int64_t(state) * width_, entries_ = int64_t(states) * width_;
    end_ = rules.ends ? lesser(rules.ends[index], width_) : width_;
    tail_ = end_ < width_ ? rules.tails[index] : entry(width_ - 1);
  }

  int action(int level) const {
    const int64_t column = greater<int64_t>(level + offset_, 0);
    return column < end_ ? entry(column) : tail_;
  }

  // Whether every level from this one on has the same action.
  bool constant_from(int level) const { return width_ == 1 || greater<int64_t>(level + offset_, 0) >= end_; }

  // Of the 16 levels from this one, those among `lanes` that take an action.
  unsigned taking(int taken, int level, unsigned lanes) const {
    if (constant_from(level)) return lanes;
#ifdef __SSE2__
    if (const int64_t column = level + offset_; !wide_ && column >= 0 && first_ + column + 16 <= entries_) {
      const auto* actions = reinterpret_cast<const __m128i*>(static_cast<const int8_t*>(row_) + first_ + column);
      const unsigned head = (1u << lesser<int64_t>(end_ - column, 16)) - 1;
      const unsigned same = _mm_movemask_epi8(_mm_cmpeq_epi8(_mm_loadu_si128(actions), _mm_set1_epi8(taken)));
      return lanes & ((same & head) | (tail_ == taken ? ~head : 0));
    }
#endif
    for (unsigned rest = lanes; rest; rest &= rest - 1)
      if (action(level + __builtin_ctz(rest)) != taken) lanes ^= rest & -rest;
    return lanes;
  }

 private:
  int entry(int64_t column) const {
    return wide_ ? static_cast<const int32_t*>(row_)[first_ + column] : static_cast<const int8_t*>(row_)[first_ + column];
  }

  const void* row_;
  bool wide_;
  int width_, end_, tail_;
  int64_t offset_, first_, entries_;
};
