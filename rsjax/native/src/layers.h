// The solver's sweeps over compressed rows. Their JAX twins, in sweeps.py and shortfall.py of rsjax/bellman/solvers,
// explain each.
//
// The solver is never traced, so it calls these directly, on NumPy arrays that it has made and checked itself. A call
// then compiles nothing and copies nothing, and works in place.
#include <algorithm>
#include <cmath>

namespace rsjax {
namespace {

struct Rows {
  const int32_t *first_row, *first, *to;
  const double* probability;
};

// Node 0 is the end. A move of 0 leads to an earlier block or stays in its own, and the last node is the start.
struct Layered {
  Rows rows;
  const int64_t* move;
  const int32_t *first_node, *leader;
  const bool* inside;
  int64_t nodes, blocks;
};

struct Change {
  int64_t layer, node, row;
};

struct Entry {
  double shortfall, loss;
};

struct Layer {
  const Layered& graph;
  const double *loss, *mean;
  double price;
  Entry* ring;
  int64_t depth, layer, slot;

  // Of a row's outcomes, but for those that `skip` takes.
  template <class Skip>
  Entry expected(int row, Skip skip) const {
    Entry sum = {price * loss[row], loss[row]};
    for (int i = graph.rows.first[row]; i < graph.rows.first[row + 1]; i++) {
      if (skip(i)) continue;
      const int64_t move = graph.move[i], to = graph.rows.to[i];
      const Entry next = move > layer ? Entry{mean ? mean[to] + double(move - layer) : 0.0, 0.0}
                                      : ring[(slot - move + (move > slot ? depth : 0)) * graph.nodes + to];
      sum.shortfall += graph.rows.probability[i] * next.shortfall, sum.loss += graph.rows.probability[i] * next.loss;
    }
    return sum;
  }

  // An action gives way only to one that is better by more than rounding.
  Entry best(int node, int32_t& rule) const {
    auto none = [](int) { return false; };
    Entry least = expected(rule, none);
    for (int row = graph.rows.first_row[node], old = rule; row < graph.rows.first_row[node + 1]; row++) {
      if (row == old || price * loss[row] >= least.shortfall) continue;
      const Entry other = expected(row, none);
      if (other.shortfall < least.shortfall * (1 - 2e-15)) least = other, rule = row;
    }
    return least;
  }

  // Iterates on a block with cycles from above and from below. Returns the relative gap that is left.
  double settle(int begin, int end, int32_t* rule, double negligible) const {
    struct Edge { int to, leader; double probability; };
    struct Row { Entry known; size_t end; };
    thread_local std::vector<Edge> stored_edges;
    thread_local std::vector<Row> stored_rows;
    auto& edges = stored_edges;
    auto& rows = stored_rows;
    edges.clear(), rows.clear();
    const int32_t *first_row = graph.rows.first_row, *leader = graph.leader;
    for (int row = first_row[begin]; row < first_row[end]; row++) {
      const Entry known = expected(row, [&](int i) {
        const int to = graph.rows.to[i];
        if (to < begin || graph.move[i]) return false;
        return edges.push_back({to, leader[to] - begin, graph.rows.probability[i]}), true;
      });
      rows.push_back({known, edges.size()});
    }
    Entry* now = ring + slot * graph.nodes;
    std::vector<double> low(end - begin, 0.0), raised(end - begin, INFINITY);
    for (size_t sweep = 0; sweep < 1000 + 1000000 / edges.size(); sweep++) {
      bool moved = false, steady = true;
      double gap = 0;
      for (size_t node = begin, edge = 0; node < size_t(end); node++) {
        Entry least = {INFINITY, 0}, kept = least;
        double& shared = raised[leader[node] - begin];
        int chosen = rule[node];
        for (int row = first_row[node]; row < first_row[node + 1]; row++) {
          auto [sum, last] = rows[row - first_row[begin]];
          double below = sum.shortfall;
          for (; edge < last; edge++) {
            const auto [to, led, p] = edges[edge];
            sum.shortfall += p * now[to].shortfall, sum.loss += p * now[to].loss, below += p * low[led];
          }
          if (!graph.inside[row]) shared = std::min(shared, below);
          if (row == rule[node]) kept = sum;
          if (sum.shortfall < least.shortfall) least = sum, chosen = row;
        }
        if (least.shortfall < kept.shortfall * (1 - 1e-14)) kept = least, rule[node] = chosen;
        moved |= kept.shortfall < now[node].shortfall;
        steady &= std::abs(kept.loss - now[node].loss) <= 1e-13 * (1 + kept.loss);
        now[node] = kept;
        if (size_t(leader[node]) == node) moved |= shared > low[node - begin], low[node - begin] = shared, shared = INFINITY;
        gap = std::max(gap, (kept.shortfall - low[leader[node] - begin]) / (kept.shortfall + negligible));
      }
      if (steady && (gap <= 1e-13 || !moved)) return gap;
    }
    return INFINITY;
  }
};

#if defined(__x86_64__) && defined(__GLIBC__)
#define RSJAX_WIDE __attribute__((target_clones("default", "avx2", "avx512f"), flatten))
#else
#define RSJAX_WIDE
#endif

// One step of a bound on the shortfall, on a grid of budgets: from above if `side` is 1, and from below if it is -1.
struct Bound {
  Rows rows;
  const int32_t* action;
  const double *shaped, *charge;
  double* scratch;
  int64_t states, points, aligned;

  // A state's tables, from point -1 on: its row, the two ends and the bend of each cell, and its two envelopes.
  enum Table { kRow, kBend, kLeft, kRight, kRising, kGentle };
  double* table(int64_t state, Table which) const { return scratch + (which * states + state) * (points + 2) + 1; }

  double read(const double* row, double position) const {
    const int cell = std::clamp(position, 0.0, points - 2.0);
    const double part = std::clamp(position - cell, 0.0, 1.0);
    return (1 - part) * row[cell] + part * row[cell + 1] + std::max(position - (points - 1), 0.0);
  }

  RSJAX_WIDE void prepare(const double* following, double first, double discount, int side, double allowance) const {
    const int n = points;
    std::vector<double> worst(n + 1), slope(n + 2), part(2 * n), beyond(2 * n);
    std::vector<int> cell(2 * n);
    for (int i = 0; i < 2 * n; i++) {  // Where the new points fall among the old, and then the old among the new.
      const double position = (i < n ? (first + i) / discount : (first + i - n) * discount) - first;
      cell[i] = std::clamp(position, 0.0, n - 2.0), part[i] = std::clamp(position - cell[i], 0.0, 1.0);
      beyond[i] = std::max(position - (n - 1), 0.0);
    }
    auto at = [&](const double* row, int i) { return (1 - part[i]) * row[cell[i]] + part[i] * row[cell[i] + 1] + beyond[i]; };
    for (int64_t state = 0; state < states; state++, following += n) {
      double *row = table(state, kRow), *bend = table(state, kBend);
      if (discount == 1) {
        std::copy_n(following, n, row);
      } else {
        for (int i = 0; i < n; i++) row[i] = discount * at(following, i), worst[i] = 0;
        for (int i = 0; i < n; i++)
          worst[cell[n + i] + 1] = std::max(worst[cell[n + i] + 1], side * (discount * following[i] - at(row, n + i)));
        for (int i = 0; i < n; i++) row[i] += side * allowance * std::max(worst[i], worst[i + 1]);
      }
      row[-1] = row[0], row[n] = row[n - 1] + 1;
      for (int i = 0; i <= n; i++) slope[i] = row[i] - row[i - 1];
      slope[n + 1] = slope[n];
      auto bent = [&](int i, double low, double high) {
        return std::max(-side * (std::min(std::max(slope[i + 1], low), high) - std::min(std::max(slope[i], low), high)), 0.0);
      };
      const double low = side > 0 ? 0 : -INFINITY, high = side > 0 ? 1 : INFINITY;
      bend[-1] = bent(0, low, high);
      for (int i = 0; i < n; i++) bend[i] = std::max(bent(i, low, high), bent(i + 1, low, high));
      if (side < 0) continue;
      double *left = table(state, kLeft), *right = table(state, kRight);
      right[-1] = row[0];
      for (int i = -1; i < n; i++) left[i] = row[i] + bent(i + 1, 1, INFINITY);
      for (int i = 0; i < n; i++) right[i] = row[i + 1] + bent(i, -INFINITY, 0);
      double *rising = table(state, kRising), *gentle = table(state, kGentle), most = -INFINITY, less = -INFINITY;
      for (int i = 0, j = n - 1; i < n; i++, j--)
        rising[i] = most = std::max(most, row[i]), gentle[j] = (less = std::max(less, row[j] - (first + j))) + (first + j);
    }
  }

  RSJAX_WIDE void action_row(int row, int side, double allowance, double* __restrict q) const {
    const int n = points;
    std::fill_n(q, n, charge[row]);
    for (int k = rows.first[row]; k < rows.first[row + 1]; k++) {
      const double p = rows.probability[k], near = std::clamp(aligned ? std::nearbyint(-shaped[k]) : -shaped[k], -n - 1.0, n + 1.0);
      const int whole = std::floor(near + 1e-12), to = rows.to[k];
      const int begin = std::clamp(-1 - whole, 0, n), end = std::clamp(n - whole, 0, n);
      const double part = near - whole > 1e-12 ? near - whole : 0, *own = table(to, kRow), flat = p * own[0];
      const double steep = own[n - 1] + (whole + part - (n - 1)) + std::max(-shaped[k] - (n + 1), 0.0);
      const double *left = side > 0 ? table(to, kLeft) : own, *right = side > 0 ? table(to, kRight) : own + 1;
      const double a = p * (1 - part), b = p * part, c = side * allowance * a * part, *bend = table(to, kBend);
      for (int i = 0; i < begin; i++) q[i] += flat;
      if (part)
        for (int i = begin; i < end; i++) q[i] += a * left[i + whole] + b * right[i + whole] + c * bend[i + whole];
      else
        for (int i = begin; i < end; i++) q[i] += p * own[i + whole];
      for (int i = end; i < n; i++) q[i] += p * (steep + i);
    }
  }

  RSJAX_WIDE void lower(double first, double allowance, const double* mean, const int32_t* component, double* out) const {
    const int n = points;
    std::vector<double> q(n), before(n + 2, 0.0);
    std::fill_n(out, states * n, INFINITY);
    for (int64_t state = 0; state < states; state++)
      for (int row = rows.first_row[state]; row < rows.first_row[state + 1]; row++) {
        if (charge[row] == INFINITY) continue;
        double* least = out + (component ? component[state] : state) * n;
        action_row(row, -1, allowance, q.data());
        for (int i = 0; i < n; i++) least[i] = std::min(least[i], q[i]);
      }
    for (int64_t state = 0; state < states; state++) {  // The state that a component shares is its last.
      double *row = out + state * n, *over = before.data() + 1;
      if (component && component[state] != state) std::copy_n(out + int64_t(component[state]) * n, n, row);
      for (int slope = 0; slope < 2; slope++) {
        for (int i = 0; i < n; i++) q[i] = slope ? first + i - mean[state] : 0, over[i] = row[i] - q[i];
        for (int i = 0; i < n; i++)
          row[i] = (slope ? i > n - 3 : i < 2) | (over[i - 1] < -1) | (over[i + 1] < -1) ? std::min(row[i], q[i]) : row[i];
        for (int i = 0; i < n; i++) over[i] = row[i] - q[i];
        for (int i = 0; i < n; i++)
          row[i] = (over[i] <= 0) & (bool(aligned) | ((over[i - 1] <= 0) & (over[i + 1] <= 0))) ? q[i] : row[i];
      }
    }
  }

  // `kept` holds the left ends of all cells and then their right ends, and is updated in place like `actions`.
  RSJAX_WIDE void upper(const double* now, int32_t* __restrict actions, double* kept, double* out) const {
    const int n = points, step = !aligned, cells = n - step;
    std::vector<double> buffer(3 * n);
    std::vector<int32_t> chosen(n);
    double *__restrict q = buffer.data(), *__restrict left = q + n, *__restrict right = left + n;
    for (int64_t state = 0; state < states; state++, now += n, out += n, actions += cells) {
      double *old_left = kept ? kept + state * cells : kept, *old_right = kept ? old_left + states * cells : kept;
      std::fill_n(left, n, INFINITY), std::fill_n(right, n, INFINITY);
      for (int row = rows.first_row[state]; row < rows.first_row[state + 1]; row++) {
        action_row(row, 1, 1, q);
        double first = charge[row], last = charge[row];
        for (int k = rows.first[row]; k < rows.first[row + 1]; k++) {
          first += rows.probability[k] * read(table(rows.to[k], kRising), -shaped[k]);
          last += rows.probability[k] * read(table(rows.to[k], kGentle), n - 1 - shaped[k]);
        }
        q[0] = std::max(q[0], first), q[n - 1] = std::max(q[n - 1], last);
        const int32_t own = action[row], always = row == rows.first_row[state];
        for (int i = 0; i < cells; i++) {
          const double a = q[i], b = q[i + step];
          if (always | ((a + b) * (1 + 1e-13) < left[i] + right[i])) left[i] = a, right[i] = b, chosen[i] = own;
        }
        for (int i = 0; i < (kept ? cells : 0); i++)
          if ((actions[i] == own) & (q[i] <= now[i]) & (q[i + step] <= now[i + step])) old_left[i] = q[i], old_right[i] = q[i + step];
      }
      if (!kept) std::copy_n(chosen.data(), cells, actions);
      for (int i = 0; i < (kept ? cells : 0); i++) {
        if ((left[i] < now[i] - 1e-12 * (1 + now[i])) & (right[i] <= now[i + step]))
          old_left[i] = left[i], old_right[i] = right[i], actions[i] = chosen[i];
        left[i] = old_left[i], right[i] = old_right[i];
      }
      out[0] = step ? std::max(left[0], 0.0) : left[0], left[n - 1] = step ? 0 : left[n - 1];
      for (int i = 1; i < n; i++) out[i] = step ? std::max(left[i], right[i - 1]) : left[i];
    }
  }
};

}  // namespace
}  // namespace rsjax

#pragma GCC visibility push(default)
extern "C" {

void rsjax_back_up(const rsjax::Rows* given, int64_t count, const int32_t* order, const double* gain, double discount,
                   const double* later, double* values, int32_t* rule) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  const rsjax::Rows rows = *given;
  for (int64_t index = 0; index < count; index++) {
    const int state = order ? order[index] : index;
    const int begin = rows.first_row[state], end = rows.first_row[state + 1];
    double best = order ? later[state] : -INFINITY;
    int chosen = order ? rule[state] : begin;
    for (int row = begin; row < end; row++) {
      double sum = 0;
      for (int i = rows.first[row]; i < rows.first[row + 1]; i++) sum += rows.probability[i] * later[rows.to[i]];
      const double q = gain[row] + discount * sum;
      chosen += (row - chosen) & -int(q - 1e-14 * (std::abs(gain[row]) + std::abs(sum)) > best);
      best = std::max(best, q);
    }
    values[state] = best, rule[state] = chosen;
  }
}

// Returns the first layer that it has not finished. `record` gets the start's entry and the gap of each layer.
int64_t rsjax_layers(const rsjax::Layered* graph, const double* loss, const double* mean, double price,
                     double negligible, rsjax::Entry* ring, int64_t depth, int32_t* rule, int64_t first, int64_t last,
                     double* record, rsjax::Change* changes, int64_t room, int64_t* count) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  const int64_t nodes = graph->nodes;
  std::vector<int32_t> next(rule, rule + nodes);
  for (int64_t layer = first; layer < last; layer++, record += 3) {
    if (*count + nodes > room) return layer;
    const rsjax::Layer at = {*graph, loss, mean, price, ring, depth, layer, layer % depth};
    rsjax::Entry *now = ring + at.slot * nodes, *before = ring + (layer + depth - 1) % depth * nodes;
    now[0] = {mean ? 0.0 : double(layer), 0.0};
    record[2] = 0;
    for (int64_t block = 1; block < graph->blocks; block++) {
      const int begin = graph->first_node[block], end = graph->first_node[block + 1];
      if (end - begin == 1) {  // An excess of 0 stays 0 as the allowance grows.
        now[begin] = mean && layer && !before[begin].shortfall ? before[begin] : at.best(begin, next[begin]);
        continue;
      }
      for (int node = begin; node < end; node++)
        now[node] = layer ? rsjax::Entry{before[node].shortfall + !mean, before[node].loss}
                          : rsjax::Entry{mean ? mean[node] : 0.0, 0.0};
      if (!((record[2] = std::max(record[2], at.settle(begin, end, next.data(), negligible))) <= 1e-11)) return layer;
    }
    record[0] = now[nodes - 1].shortfall, record[1] = now[nodes - 1].loss;
    if (!std::equal(next.begin(), next.end(), rule))
      for (int64_t node = 1; node < nodes; node++)
        if (next[node] != rule[node]) changes[(*count)++] = {layer, node, rule[node] = next[node]};
  }
  return last;
}

// Returns whether the mass of every layer has left its cycles.
bool rsjax_spread(const rsjax::Layered* graph, const rsjax::Change* changes, int64_t count, double* ring, int64_t depth,
                  int32_t* rule, int64_t first, int64_t last, double* ended) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  const rsjax::Rows rows = graph->rows;
  for (int64_t layer = first, change = 0; layer < last; layer++) {
    for (; change < count && changes[change].layer <= layer; change++) rule[changes[change].node] = changes[change].row;
    const int64_t slot = layer % depth;
    double* now = ring + slot * graph->nodes;
    for (int64_t block = graph->blocks - 1; block > 0; block--) {
      const int begin = graph->first_node[block], end = graph->first_node[block + 1];
      for (int sweep = 0, moved = true; moved; sweep++) {
        if (sweep > 100000) return false;
        moved = false;
        for (int node = end - 1; node >= begin; node--) {
          const double mass = now[node];
          now[node] = 0;
          if (mass < (sweep ? 1e-24 : 1e-300)) continue;
          moved = end - begin > 1;
          for (int i = rows.first[rule[node]]; i < rows.first[rule[node] + 1]; i++) {
            const int64_t later = slot + graph->move[i];
            ring[(later < depth ? later : later - depth) * graph->nodes + rows.to[i]] += mass * rows.probability[i];
          }
        }
      }
    }
    ended[layer - first] = now[0], now[0] = 0;
  }
  return true;
}

void rsjax_lower_step(const rsjax::Bound* bound, const double* following, double first, double discount,
                      double allowance, const double* mean, const int32_t* component, double* out) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  bound->prepare(following, first, discount, -1, allowance);
  bound->lower(first, allowance, mean, component, out);
}

void rsjax_upper_step(const rsjax::Bound* bound, const double* following, double first, double discount,
                      int32_t* actions, double* kept, double* out) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  bound->prepare(following, first, discount, 1, 1);
  bound->upper(following, actions, kept, out);
}

}  // extern "C"
#pragma GCC visibility pop
