// The kernels for the instruction set that RSJAX_INSTRUCTIONS names. No result depends on the width of a vector, so
// every instruction set gives the same bits.
#include "kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include <type_traits>
#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace rsjax {
namespace {
#include "common.h"
#include "cells.h"
#include "episode.h"
#include "gamma.h"
#include "grid.h"
#include "markov.h"
#include "push.h"
#include "shortfall.h"
}  // namespace

const Kernels RSJAX_INSTRUCTIONS = {
    {run<Shortfall<float>>, run<Shortfall<double>>},
    {run<Markov<float>>, run<Markov<double>>},
    {run<Push<float>>, run<Push<double>>},
    {rollout<float>, rollout<double>},
    count,
    {run<GridShortfall<float>>, run<GridShortfall<double>>},
    {run<CellPush<float>>, run<CellPush<double>>},
    {run<Gamma<float>>, run<Gamma<double>>},
};

}  // namespace rsjax
