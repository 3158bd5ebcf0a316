// Logarithms of Gamma draws. Their definition is rsjax.operators.statistics.dirichlet, and these are the same draws.
//
// Entries go in batches that stay in the fastest cache. Each formula is a short loop of its own, so that the processor
// overlaps its turns, and only the rejected entries are tried again.

template <class Real>
class Gamma {
  static constexpr int kVector = kLanes<Real>, kMantissa = sizeof(Real) == 4 ? 23 : 52, kBatch = 1024;
  using Reals = Vector<Real>;
  using Bits = decltype(Reals{} < Reals{});
  using Words = typename VectorOf<uint32_t, kVector>::Type;

 public:
  Gamma(const GammaCall& call, Scratch&) : call_(call), key_{call.key[0], call.key[1]} {}

  const char* run() {
    const Real* shapes = static_cast<const Real*>(call_.shape);
    Real* drawn = static_cast<Real*>(call_.drawn);
    for (int first = 0; first < call_.count; first += kBatch) {
      const int size = lesser(kBatch, call_.count - first);
      Real power[kBatch];
      memcpy(shape_, shapes + first, sizeof(Real) * size);
      for (int i = 0; i < kBatch; i++) index_[i] = first + i;
      fill(power, size, [&, key = fold_in(key_, 0u)](int i) { return uniform(key, i); });
      fill(power, size, [&](int i) { return logarithm(1 - load(power + i)) / load(shape_ + i); });
      attempt(1, size);
      for (int i = 0; i < size; i++) drawn[first + i] = found_[i] + power[i];
      for (int number = 2, count = size; (count = keep_rejected(count)) && number < 100; number++) {
        attempt(number, count);
        for (int i = 0; i < count; i++) drawn[index_[i]] = found_[i] + power[index_[i] - first];
      }
    }
    return nullptr;
  }

 private:
  template <class Function>
  static void fill(Real* to, int count, Function function) {
    for (int i = 0; i < count; i += kVector) store(to + i, function(i));
  }

  int keep_rejected(int count) {
    int kept = 0;
    fill(found_, count, [&](int i) { return load(found_ + i) - load(found_ + i); });
    for (int first = 0; first < count; first += kVector)
      for (unsigned lanes = nonzero_lanes(found_ + first); lanes; lanes &= lanes - 1)
        if (const int i = first + __builtin_ctz(lanes); i < count) index_[kept] = index_[i], shape_[kept++] = shape_[i];
    return kept;
  }

  // One proposal for each of the first entries: its logarithm, or NaN if it is rejected.
  void attempt(uint32_t number, int count) {
    const Key key = fold_in(key_, number);
    Real z[kBatch], limit[kBatch];
    auto centre = [&](int i) { return load(shape_ + i) + Real(2.0 / 3); };
    fill(z, count, [&, first = fold_in(key, 0u)](int i) { return uniform(first, i); });
    fill(limit, count, [&, second = fold_in(key, 1u)](int i) { return uniform(second, i); });
    fill(limit, count, [&](int i) { return logarithm(load(limit + i)); });
    fill(z, count, [&](int i) { return normal(load(z + i)); });
    for (int i = 0; i < count; i++) found_[i] = z[i] / sqrt(9 * (shape_[i] + Real(2.0 / 3)));
    fill(found_, count, [&](int i) {
      const Reals step = load(found_ + i), base = 1 + step;
      const Reals log_cube = 3 * (logarithm(base) + (step - (base - 1)) / base);
      const Reals threshold = load(z + i) * load(z + i) / 2 + centre(i) * (log_cube - step * (3 + step * (3 + step)));
      return (base > 0) & (load(limit + i) < threshold) ? logarithm(centre(i)) + log_cube : Real(NAN);
    });
  }

  Reals uniform(Key key, int entry) const {
    Words index;
    memcpy(&index, index_ + entry, sizeof index);
    const auto [high, low] = fold_in(key, index);
    auto bits = [](Words words) { return __builtin_convertvector(words, Bits); };
    const Bits fraction = kMantissa == 23 ? bits((high ^ low) >> 9) : bits(high) << 20 | bits(low >> 12);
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
    x = greater(x, Reals{});  // The bits of a negative number, whose logarithm is never used, would overflow.
    const Bits exponent = ((Bits)x - (Bits)(Reals{} + Real(M_SQRT1_2))) >> kMantissa;
    const Reals m = (Reals)((Bits)x - (exponent << kMantissa)), s = (m - 1) / (m + 1), square = s * s;
    Reals sum = {};
    for (int odd = kMantissa == 23 ? 9 : 19; odd > 0; odd -= 2) sum = sum * square + Real(2.0 / odd);
    return __builtin_convertvector(exponent, Reals) * Real(M_LN2) + s * sum;
  }

  // The normal quantile, by Giles's polynomials for the inverse of erf, as in XLA, and in the tails by Newton's method.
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
  uint32_t index_[kBatch];  // The entries of a batch that have not been accepted yet.
  Real shape_[kBatch] = {}, found_[kBatch] = {};
};
