// Statistics of images: the quantiles of sorted values, and local correlations.
#pragma once
#include "kernels/task.h"

template <class T>
struct QuantileArguments {
  Extent extent;          // its grid is (channels, values)
  const T* values;        // (batch, 1, channels, values): ascending, and +∞ where not valid
  const T* numerators;    // (batch, fractions)
  T* quantiles;           // (batch, channels, 3, fractions)
  int denominator;
  int min_spike_numerator;
  int min_spike_ratio;
  MM_FIELDS(values, numerators, quantiles, denominator, min_spike_numerator, min_spike_ratio)
};

// A task owns one fraction of one channel, which is its pass.
template <class Simd>
struct Quantiles {
  using T = typename Simd::T;
  using Arguments = QuantileArguments<T>;
  static constexpr int width = 1;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int size = args.extent.grid_shape[1];
    const int fraction_count = args.extent.element_count;
    const long long row = task.item * args.extent.pass_count + task.pass;
    const T* values = args.values + row * size;
    const int count = search(0, size, [&](int i) MM_LAMBDA { return values[i] - values[i] == 0; });
    const auto find_start = [&](int index) MM_LAMBDA {
      return search(0, index, [&](int i) MM_LAMBDA { return values[i] < values[index]; });
    };
    const auto find_stop = [&](int index) MM_LAMBDA {
      return search(index, count, [&](int i) MM_LAMBDA { return values[i] <= values[index]; });
    };

    const double fraction = double(args.numerators[task.item * fraction_count + task.first_element]) / args.denominator;
    const double position = (count ? count - 1 : 0) * fraction;
    const int index = int(position);
    const long long start = find_start(index);
    const long long stop = find_stop(index);
    const long long lower_count = start ? start - find_start(start - 1) : 0;
    const long long higher_count = stop < count ? find_stop(stop) - stop : 0;
    const long long neighbor_count = lower_count > higher_count ? lower_count : higher_count;
    const bool is_spike = stop - start > args.min_spike_ratio * neighbor_count &&
                          (stop - start) * args.denominator > (long long)args.min_spike_numerator * count;
    T* quantile = args.quantiles + row * 3 * fraction_count + task.first_element;
    quantile[0] = values[index + (fraction >= 0.5 && position > index)];
    quantile[fraction_count] = values[index];
    quantile[2 * fraction_count] = is_spike;
  }

  // Returns the first index in [begin, end) for which `is_before` is false, or `end`.
  template <class Predicate>
  static MM_INLINE int search(int begin, int end, Predicate is_before) {
    while (begin < end) {
      const int middle = begin + (end - begin) / 2;
      if (is_before(middle)) begin = middle + 1;
      else end = middle;
    }
    return begin;
  }
};

template <class T>
struct BlockCorrelationArguments {
  Extent extent;
  const T* pairs;    // (batch, 2, *grid): fixed, then moving
  const T* warped;   // (batch, 1, *grid)
  const T* weights;  // (batch, 1, *grid)
  T* terms;          // (batch, 2, 8, blocks)
  int slice_axis;    // in 3D
  int bin_size;      // pixels
  int block_size;    // bins
  MM_FIELDS(pairs, warped, weights, terms, slice_axis, bin_size, block_size)
};

// A task owns one block of one slice.
template <class Simd, int D>
struct BlockCorrelations {
  using T = typename Simd::T;
  using Arguments = BlockCorrelationArguments<T>;
  static constexpr int width = 1;
  static constexpr int term_count = 8;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    // The smallest bin is the usual one, and its loops unroll.
    if (args.bin_size == 2) measure_block(args, task, 2);
    else measure_block(args, task, args.bin_size);
  }

  static MM_INLINE void measure_block(const Arguments& args, const Task<T>& task, int bin_size) {
    const int* shape = args.extent.grid_shape;
    const bool has_leading_slices = D == 3 && args.slice_axis == 0;
    const bool has_trailing_slices = D == 3 && args.slice_axis == 2;
    const int inner_size = D == 3 ? shape[2] : 1;
    const int outer_stride = shape[1] * inner_size;
    const int height = has_leading_slices ? shape[1] : shape[0];
    const int length = has_trailing_slices ? shape[1] : shape[D - 1];
    const int row_stride = has_leading_slices ? inner_size : outer_stride;
    const int column_stride = has_trailing_slices ? inner_size : 1;
    const int slice_stride = has_leading_slices ? outer_stride : has_trailing_slices ? 1 : inner_size;

    const int span = bin_size * args.block_size;
    const int column_block_count = (length + span - 1) / span;
    const int slice_block_count = (height + span - 1) / span * column_block_count;
    const int first_row = task.first_element % slice_block_count / column_block_count * span;
    const int first_column = task.first_element % column_block_count * span;
    const int row_count = take_min(span, height - first_row);
    const int column_count = take_min(span, length - first_column);
    const long long node_count = (long long)shape[0] * outer_stride;
    const int origin =
        task.first_element / slice_block_count * slice_stride + first_row * row_stride + first_column * column_stride;
    const T* fixed = args.pairs + 2 * task.item * node_count + origin;
    const T* images[4] = {fixed, fixed + node_count, args.warped + task.item * node_count + origin,
                          args.weights + task.item * node_count + origin};

    T weight_sum = 0, sums[3] = {}, squares[3] = {}, products[3] = {}, distances[3] = {};
    int bin_count = 0;
    for (int row = 0; row < row_count; row += bin_size) {
      for (int column = 0; column < column_count; column += bin_size, ++bin_count) {
        T bin[4] = {};
        const auto average_bin = [&](int bin_height, int bin_length) MM_LAMBDA {
          for (int i = 0; i < bin_height; ++i) {
            for (int j = 0; j < bin_length; ++j) {
              const int offset = (row + i) * row_stride + (column + j) * column_stride;
              MM_UNROLL for (int k = 0; k < 4; ++k) bin[k] += images[k][offset];
            }
          }
          MM_UNROLL for (int k = 0; k < 4; ++k) bin[k] *= T(1) / (bin_height * bin_length);
        };
        if (row + bin_size <= row_count && column + bin_size <= column_count) average_bin(bin_size, bin_size);
        else average_bin(take_min(bin_size, row_count - row), take_min(bin_size, column_count - column));
        weight_sum += bin[3];
        MM_UNROLL for (int k = 0; k < 3; ++k) {
          sums[k] += bin[3] * bin[k];
          squares[k] += bin[3] * bin[k] * bin[k];
          products[k] += bin[3] * bin[k] * bin[0];
          distances[k] += bin[3] * take_absolute(bin[k] - bin[0]);
        }
      }
    }

    const T inverse_weight = weight_sum > T(1e-6) * bin_count ? 1 / weight_sum : 1 / (T(1e-6) * bin_count);
    T variances[3];
    MM_UNROLL for (int k = 0; k < 3; ++k) {
      const T variance = squares[k] - sums[k] * sums[k] * inverse_weight;
      variances[k] = variance < 0 ? 0 : variance;
    }
    const int block_count = args.extent.element_count;
    MM_UNROLL for (int k = 1; k < 3; ++k) {
      T* terms = args.terms + (task.item * 2 + k - 1) * term_count * block_count + task.first_element;
      const T covariance = products[k] - sums[0] * sums[k] * inverse_weight;
      T deviation_product;
      Simd::store(&deviation_product, Simd::square_root(Simd::splat(variances[0] * variances[k])), 1);
      const T values[term_count] = {take_absolute(covariance), deviation_product, weight_sum, distances[k],
                                    take_absolute(sums[k] - sums[0]), squares[0] + squares[k], sums[0], sums[k]};
      MM_UNROLL for (int i = 0; i < term_count; ++i) terms[i * block_count] = values[i] / bin_count;
    }
  }

  static MM_INLINE T take_absolute(T x) { return x < 0 ? -x : x; }
  static MM_INLINE int take_min(int a, int b) { return a < b ? a : b; }
};
