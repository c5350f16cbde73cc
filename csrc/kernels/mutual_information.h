// The gradient of Mattes mutual information, in both directions. A row of a joint histogram is a bin of the target,
// with a linear Parzen window, and a column is a bin of the warped image, with a cubic B-spline.
// The chain is: histogram_partial, histogram_sum, information_adjoint, histogram_adjoint.
#pragma once
#include "kernels/pair_sample.h"
#include "kernels/reduction.h"

template <class T>
struct HistogramArguments {
  Extent extent;
  const T* pairs;         // (batch, 2, *grid): fixed, moving
  const T* texels;        // (batch, 2, *grid, 4)
  const T* weights;       // (batch, *grid)
  const T* displacement;  // (batch, 2, D, *grid)
  const T* scales;        // (batch, D): voxels per unit of displacement
  T* histograms;          // (batch, 2, element_count, bin_count²); the adjoint reads the gradient of their sum here
  T* grad_displacement;   // like `displacement`; null except in the adjoint
  int interval_count;     // of the spline over [0, 1], which has three more bins than intervals
  MM_FIELDS(pairs, texels, weights, displacement, scales, histograms, grad_displacement, interval_count)
};

template <class T>
struct HistogramSumArguments {
  Extent extent;
  const T* histograms;  // (batch, 2, partial_count, bin_count²)
  T* histogram;         // (batch, 2, bin_count²)
  int partial_count;
  MM_FIELDS(histograms, histogram, partial_count)
};

template <class T>
struct InformationArguments {
  Extent extent;
  const T* histogram;  // (batch, 2, bin_count, bin_count)
  const T* factors;    // (batch, 2): the count that is added to each bin, then the factor on the result
  T* grad_histogram;
  MM_FIELDS(histogram, factors, grad_histogram)
};

// The 2 × 4 bins to which each voxel of a packet contributes. Intensities are clamped to [0, 1].
template <class Simd>
struct ParzenWindow {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  typename Simd::Int offset;  // of the first bin
  Real row_weight[2];
  Real fraction;  // of the warped intensity within its interval of the spline

  MM_INLINE ParzenWindow(Real target, Real warped, Real weight, int bin_count) {
    Real row_fraction;
    const auto row = locate_interval(target, bin_count - 1, row_fraction);
    offset = row * bin_count + locate_interval(warped, bin_count - 3, fraction);
    row_weight[1] = weight * row_fraction;
    row_weight[0] = weight - row_weight[1];
  }

  // A NaN fails every comparison, so it gets a valid interval.
  static MM_INLINE typename Simd::Int locate_interval(Real intensity, int interval_count, Real& fraction) {
    const Real one = Simd::splat(1);
    const Real position = T(interval_count) * (intensity > 0 ? intensity < one ? intensity : one : Simd::splat(0));
    const Real last_interval = Simd::splat(interval_count - 1);
    const auto interval = Simd::truncate(position < last_interval ? position : last_interval);
    fraction = position - Simd::to_real(interval);
    return interval;
  }
};

// An element owns one histogram, of every element_count-th voxel (reduction.h). A GPU's threads would otherwise
// contend for a few bins, and add in no fixed order.
template <class Simd, int D>
struct PartialHistogram {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = HistogramArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int bin_count = args.interval_count + 3;
    const int cell_count = bin_count * bin_count;
    const long long first_histogram = (2 * task.item + task.pass) * args.extent.element_count + task.first_element;
    T* const histograms = args.histograms + first_histogram * cell_count;
    const Real zero = Simd::splat(0);
    // Lanes past the last element add zeros to the first lane's histogram.
    const int lane_count = args.extent.element_count - task.first_element;
    const auto has_element = Simd::iota() < Simd::splat(lane_count);
    const auto lane_offset = Simd::truncate(has_element ? Simd::iota() : zero) * cell_count;
    MM_ROLLED for (int i = 0; i < cell_count * width; i += width)
      Simd::store(histograms + i, zero, lane_count < width ? cell_count * lane_count - i : width);
    const T* const scales = args.scales + task.item * D;
    Extent voxels = args.extent;
    voxels.element_count = Grid<Simd, D>(args.extent, 1).scalar_count;
    visit_packets(args.extent, task, voxels.element_count, [&](int node, int) MM_LAMBDA {
      const PairSampler<Simd, D> sampler(args, voxels, {task.item, task.pass, node, nullptr}, scales);
      const Real warped = sampler.sample_channel(args.texels, 1, 0).value;
      const Real weight = has_element ? sampler.weight : zero;
      const ParzenWindow<Simd> window(sampler.io.load(args.pairs, 1, 0), warped, weight, bin_count);
      const Real f = window.fraction;
      const Real g = 1 - f;
      const Real spline[4] = {T(1. / 6) * g * g * g, T(2. / 3) + f * f * (f / 2 - 1), T(2. / 3) + g * g * (g / 2 - 1),
                              T(1. / 6) * f * f * f};
      const auto offset = lane_offset + window.offset;
      MM_UNROLL for (int i = 0; i < 2; ++i)
        MM_UNROLL for (int j = 0; j < 4; ++j)
          Simd::scatter_add(histograms + i * bin_count + j, offset, window.row_weight[i] * spline[j]);
    });
  }
};

// A task owns one packet of bins.
template <class Simd>
struct HistogramSum {
  using T = typename Simd::T;
  using Arguments = HistogramSumArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const ChannelAccessor<Simd> io(args.extent, task);
    typename Simd::Real sum = Simd::splat(0);
    for (int i = 0; i < args.partial_count; ++i) sum += io.load(args.histograms, args.partial_count, i);
    io.store(args.histogram, 1, 0, sum);
  }
};

// Writes factor × log p(row | column): the gradient of the information, up to a constant in each row.
// A task owns one bin.
template <class Scalar>
struct InformationAdjoint {
  using T = Scalar;
  using Arguments = InformationArguments<T>;
  static constexpr int width = 1;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int bin_count = args.extent.grid_shape[0];
    const long long offset = (2 * task.item + task.pass) * args.extent.element_count;
    const T* const column = args.histogram + offset + task.first_element % bin_count;
    const T pseudocount = args.factors[2 * task.item];
    T column_sum = bin_count * pseudocount;
    for (int row = 0; row < bin_count; ++row) column_sum += column[row * bin_count];
    const T probability = (args.histogram[offset + task.first_element] + pseudocount) / column_sum;
    args.grad_histogram[offset + task.first_element] = args.factors[2 * task.item + 1] * log(probability);
  }
};

// A task owns one packet of voxels.
template <class Simd, int D>
struct HistogramAdjoint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = HistogramArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const PairSampler<Simd, D> sampler(args, args.extent, task, args.scales + task.item * D);
    const int bin_count = args.interval_count + 3;
    const auto warped = sampler.sample_channel(args.texels, 1, 0);
    const ParzenWindow<Simd> window(sampler.io.load(args.pairs, 1, 0), warped.value, sampler.weight, bin_count);
    const T* const grad_histogram = args.histograms + sampler.io.pass_index * bin_count * bin_count;
    const Real f = window.fraction;
    const Real g = 1 - f;
    const Real spline_derivative[4] = {-g * g / 2, f * (T(1.5) * f - 2), g * (2 - T(1.5) * g), f * f / 2};
    Real grad = Simd::splat(0);
    MM_UNROLL for (int i = 0; i < 2; ++i) {
      MM_UNROLL for (int j = 0; j < 4; j += 2) {
        Real low, high;
        Simd::gather_pairs(grad_histogram + i * bin_count + j, window.offset, low, high);
        grad += window.row_weight[i] * (spline_derivative[j] * low + spline_derivative[j + 1] * high);
      }
    }
    grad *= T(args.interval_count);
    MM_UNROLL for (int k = 0; k < D; ++k) sampler.io.store(args.grad_displacement, D, k, grad * warped.derivative[k]);
  }
};
