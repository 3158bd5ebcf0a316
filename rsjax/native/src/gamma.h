// Logarithms of Gamma draws. Their definition is rsjax.operators.statistics.dirichlet, and these are the same draws.
//
// A vector of entries stays in registers from its random bits to its result, and is tried again only if it must be.

template <class Real>
class Gamma {
  static constexpr int kVector = kLanes<Real>, kMantissa = sizeof(Real) == 4 ? 23 : 52;
  using Reals = Vector<Real>;
  using Bits = decltype(Reals{} < Reals{});
  using Words = typename VectorOf<uint32_t, kVector>::Type;

  template <class Word>
  struct Pair {
    Word high, low;
  };
  using Key = Pair<uint32_t>;

 public:
  Gamma(const GammaCall& call, Scratch&) : call_(call), key_{call.key[0], call.key[1]} {}

  const char* run() {
    Words index;
    for (int lane = 0; lane < kVector; lane++) index[lane] = lane;
    const Real* shapes = static_cast<const Real*>(call_.shape);
    Real* drawn = static_cast<Real*>(call_.drawn);
    const Key key = fold_in(key_, 0u);
    int first = 0;
    for (; first + kVector <= call_.count; first += kVector) store(drawn + first, draw(key, index + first, load(shapes + first)));
    Reals rest = {};
    memcpy(&rest, shapes + first, sizeof(Real) * (call_.count - first));
    rest = draw(key, index + first, rest);
    memcpy(drawn + first, &rest, sizeof(Real) * (call_.count - first));
    return nullptr;
  }

 private:
  static constexpr int kAttempts = 100;

  Reals draw(Key key, Words index, Reals shape) {
    const Reals centre = shape + Real(2.0 / 3), power = logarithm(1 - uniform(key, index)) / shape;
    Reals root = 9 * centre, found = Reals{} + Real(NAN);
    for (int lane = 0; lane < kVector; lane++) root[lane] = sqrt(root[lane]);
    for (int attempt = 1; attempt < kAttempts; attempt++) {
      for (; known_ < attempt; known_++)
        for (uint32_t i = 0; i < 2; i++) keys_[known_][i] = fold_in(fold_in(key_, known_ + 1u), i);
      const Reals limit = logarithm(uniform(keys_[attempt - 1][1], index));
      const Reals z = normal(uniform(keys_[attempt - 1][0], index)), step = z / root, base = 1 + step;
      const Reals log_cube = 3 * (logarithm(base) + (step - (base - 1)) / base);
      const Reals threshold = z * z / 2 + centre * (log_cube - step * (3 + step * (3 + step)));
      found = (found != found) & (base > 0) & (limit < threshold) ? log_cube : found;
      Real pending[kVector];
      store(pending, found - found);
      if (!nonzero_lanes(pending)) break;
    }
    return logarithm(centre) + found + power;
  }

  // jax.random.fold_in, which is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
  template <class Word>
  static Pair<Word> fold_in(Key key, Word data) {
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

  static Reals uniform(Key key, Words index) {
    const auto [high, low] = fold_in(key, index);
    const Bits fraction = kMantissa == 23 ? __builtin_convertvector((high ^ low) >> 9, Bits)
                                          : __builtin_convertvector(high, Bits) << 20 | __builtin_convertvector(low >> 12, Bits);
    return (Reals)(fraction | (Bits)(Reals{} + 1)) - 1;
  }

  template <int Count>
  static Reals polynomial(const double (&highest_first)[Count], Reals x) {
    Reals sum = Reals{} + Real(highest_first[0]);
    for (int i = 1; i < Count; i++) sum = sum * x + Real(highest_first[i]);
    return sum;
  }

  // With x = m 2^e and m near 1, it is e log 2 + 2 atanh((m - 1) / (m + 1)).
  static Reals logarithm(Reals x) {
    const Bits exponent = ((Bits)x - (Bits)(Reals{} + Real(M_SQRT1_2))) >> kMantissa;
    const Reals m = (Reals)((Bits)x - (exponent << kMantissa)), s = (m - 1) / (m + 1), square = s * s;
    Reals sum = {};
    for (int odd = kMantissa == 23 ? 9 : 19; odd > 0; odd -= 2) sum = sum * square + Real(2.0 / odd);
    return __builtin_convertvector(exponent, Reals) * Real(M_LN2) + s * sum;
  }

  // The normal quantile, by Giles's polynomials for the inverse of erf, and in the tails by Newton's method.
  static Reals normal(Reals draw) {
    constexpr Real kEdge = kMantissa == 23 ? 5 : 6.25;
    const Reals x = 2 * draw - (1 - Real(0.5) / (int64_t(1) << kMantissa)), w = -logarithm((1 - x) * (1 + x));
    Reals inverse = x * (kMantissa == 23 ? polynomial(kShort, w - kEdge / 2) : polynomial(kLong, w - kEdge / 2));
    Real beyond[kVector];
    store(beyond, greater(w - kEdge, Reals{}));
    for (unsigned lanes = nonzero_lanes(beyond); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      double y = sqrt(w[lane]) - 0.155;
      for (int i = 0; i < 3; i++) y += log(erfc(y) / (1 - fabs(x[lane]))) * erfc(y) * exp(y * y) / M_2_SQRTPI;
      inverse[lane] = copysign(y, x[lane]);
    }
    return Real(M_SQRT2) * inverse;
  }

  static constexpr double kShort[] = {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
                                      -0.00125372503, -0.00417768164, 0.246640727,    1.50140941};
  static constexpr double kLong[] = {
      -3.6444120640178197e-21, -1.6850591381820166e-19, 1.2858480715256400e-18,  1.1157877678025181e-17,
      -1.3331716628546209e-16, 2.0972767875968562e-17,  6.6376381343583238e-15,  -4.0545662729752069e-14,
      -8.1519341976054722e-14, 2.6335093153082323e-12,  -1.2975133253453532e-11, -5.4154120542946279e-11,
      1.0512122733215323e-09,  -4.1126339803469837e-09, -2.9070369957882005e-08, 4.2347877827932404e-07,
      -1.3654692000834679e-06, -1.3882523362786469e-05, 1.8673420803405714e-04,  -7.4070253416626698e-04,
      -6.0336708714301491e-03, 0.24015818242558962,     1.6536545626831027};

  const GammaCall call_;
  const Key key_;
  Key keys_[kAttempts][2];  // Of each attempt's normal and uniform draws. The first `known_` have been derived.
  int known_ = 0;
};
