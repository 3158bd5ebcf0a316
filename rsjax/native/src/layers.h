// The solver's sweeps over compressed rows. rsjax/bellman/solvers/sweeps.py has their JAX twins, and explains each.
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

class Layer {
 public:
  const Layered& graph;
  const double *loss, *mean;
  double price;
  Entry* ring;
  int64_t depth, layer, slot;

  Entry expected(int row) const {
    Entry sum = {price * loss[row], loss[row]};
    for (int i = graph.rows.first[row]; i < graph.rows.first[row + 1]; i++) {
      const Entry next = after(i);
      sum.shortfall += graph.rows.probability[i] * next.shortfall, sum.loss += graph.rows.probability[i] * next.loss;
    }
    return sum;
  }

  // An action gives way only to one that is better by the share `tie`.
  Entry best(int node, int32_t& rule, double tie) const {
    Entry least = expected(rule);
    for (int row = graph.rows.first_row[node], old = rule; row < graph.rows.first_row[node + 1]; row++) {
      if (row == old || price * loss[row] >= least.shortfall) continue;
      if (const Entry other = expected(row); other.shortfall < least.shortfall * (1 - tie)) least = other, rule = row;
    }
    return least;
  }

  // Iterates on a block with cycles from above and from below. Returns the relative gap that is left.
  double settle(int begin, int end, int32_t* rule, double negligible) const {
    Entry* now = ring + slot * graph.nodes;
    std::vector<double> low(end - begin, 0.0), raised(end - begin);
    const int outcomes = graph.rows.first[graph.rows.first_row[end]] - graph.rows.first[graph.rows.first_row[begin]];
    double gap = INFINITY;
    for (int sweep = 0; sweep < 1000 + 1000000 / outcomes; sweep++) {
      bool moved = false, steady = true;
      std::fill(raised.begin(), raised.end(), INFINITY);
      for (int node = begin; node < end; node++) {
        const Entry old = now[node], entry = now[node] = best(node, rule[node], 1e-14);
        moved |= entry.shortfall < old.shortfall;
        steady &= std::abs(entry.loss - old.loss) <= 1e-13 * (1 + entry.loss);
        double& shared = raised[graph.leader[node] - begin];
        for (int row = graph.rows.first_row[node]; row < graph.rows.first_row[node + 1]; row++) {
          if (graph.inside[row]) continue;
          double sum = price * loss[row];
          for (int i = graph.rows.first[row], to; i < graph.rows.first[row + 1]; i++) {
            const bool within = (to = graph.rows.to[i]) >= begin && !graph.move[i];
            sum += graph.rows.probability[i] * (within ? low[graph.leader[to] - begin] : after(i).shortfall);
          }
          shared = std::min(shared, sum);
        }
        if (graph.leader[node] == node) moved |= shared > low[node - begin], low[node - begin] = shared;
      }
      gap = 0;
      for (int node = begin; node < end; node++)
        gap = std::max(gap, (now[node].shortfall - low[graph.leader[node] - begin]) / (now[node].shortfall + negligible));
      if (steady && (gap <= 1e-14 || !moved)) return gap;
    }
    return INFINITY;
  }

 private:
  Entry after(int outcome) const {
    const int64_t move = graph.move[outcome], to = graph.rows.to[outcome];
    if (move > layer) return {mean ? mean[to] + double(move - layer) : 0.0, 0.0};
    return ring[(slot - move + (move > slot ? depth : 0)) * graph.nodes + to];
  }
};

}  // namespace
}  // namespace rsjax

#pragma GCC visibility push(default)
extern "C" {

void rsjax_back_up(const rsjax::Rows* given, int64_t count, const int32_t* order, const int32_t* only,
                   const double* gain, double discount, bool rising, const double* later, double* values,
                   int32_t* rule) {
  [[maybe_unused]] rsjax::FlushSubnormals flush;
  const rsjax::Rows rows = *given;
  for (int64_t index = 0; index < count; index++) {
    const int state = order ? order[index] : index;
    const int begin = only ? only[state] : rows.first_row[state], end = only ? begin + 1 : rows.first_row[state + 1];
    double best = rising ? later[state] : -INFINITY;
    int chosen = rising ? rule[state] : begin;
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
        now[begin] = mean && layer && !before[begin].shortfall ? before[begin] : at.best(begin, next[begin], 2e-15);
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

}  // extern "C"
#pragma GCC visibility pop
