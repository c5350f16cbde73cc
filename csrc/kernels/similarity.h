// The registration loss and its gradient: squared error minus local correlation, in both directions.
// The gradient's chain is: moments, the window's sum, correlation_adjoint, the transposed sum, moments_adjoint.
// A task owns one packet of voxels or of windows. Pass 0 warps the moving image, and pass 1 the fixed one.
#pragma once
#include "kernels/pair_sample.h"

template <class T>
struct MomentArguments {
  Extent extent;
  const T* pairs;         // (batch, 2, *grid): fixed, moving
  const T* texels;        // (batch, 2, *grid, 4): each image's central differences, then the image
  const T* weights;       // (batch, *grid)
  const T* displacement;  // (batch, 2, D, *grid)
  const T* factors;       // (batch, D + 1): voxels per unit of displacement, then the squared error's weight
  T* moments;             // (batch, 2, 3, *grid); the adjoint reads their gradient here
  T* grad_displacement;   // like `displacement`; null except in the adjoint
  MM_FIELDS(pairs, texels, weights, displacement, factors, moments, grad_displacement)
};

template <class T>
struct WarpedMomentArguments {
  Extent extent;
  const T* warped;    // (batch, 2, *grid): the moving image, then the fixed one
  const T* pairs;     // as above
  const T* weights;   // as above
  T* moments;         // as above
  T* squared_errors;  // like `warped`, with the weights
  MM_FIELDS(warped, pairs, weights, moments, squared_errors)
};

template <class T>
struct WindowArguments {
  Extent extent;
  const T* moments;  // (batch, 2, 3, *grid) of the unwarped images, summed over each window
  const T* weights;  // (batch, *grid), likewise
  const T* factors;  // (batch, 3): the correlation's weight per unit of `weights`, the variance's ε, the least weight
  T* windows;        // as below
  MM_FIELDS(moments, weights, factors, windows)
};

template <class T>
struct CorrelationArguments {
  Extent extent;
  const T* moments;  // (batch, 2, 3, *grid), summed over each window
  const T* windows;  // (batch, 2, 4, *grid): 1 / Σ weights, the target's mean, ∂loss/∂(cov / σ), the variance's ε
  T* result;         // (batch, 2, *grid), or in the adjoint like `moments`
  MM_FIELDS(moments, windows, result)
};

// Writes weight × (w, w², w t), for the warped image w and its target t. With Adjoint, writes the gradient of
// the displacement instead, through those moments and through the squared error.
template <class Simd, int D, bool Adjoint>
struct Moments {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = MomentArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const T* factors = args.factors + task.item * (D + 1);
    const PairSampler<Simd, D> sampler(args, args.extent, task, factors);
    const auto& io = sampler.io;
    const auto sample = sampler.sample_channel(args.texels, 1, 0);
    const Real warped = sample.value;
    const Real target = io.load(args.pairs, 1, 0);
    const Real weight = sampler.weight;
    if constexpr (Adjoint) {
      const Real grad_through_moments =
          io.load(args.moments, 3, 0) + 2 * warped * io.load(args.moments, 3, 1) + target * io.load(args.moments, 3, 2);
      const Real grad_warped = weight * (grad_through_moments + 2 * factors[D] * (warped - target));
      MM_UNROLL for (int k = 0; k < D; ++k) io.store(args.grad_displacement, D, k, grad_warped * sample.derivative[k]);
    } else {
      io.store_moments(args.moments, weight, warped, target);
    }
  }
};

// Writes the moments and the squared errors of images that are warped already.
template <class Simd>
struct WarpedMoments {
  using T = typename Simd::T;
  using Arguments = WarpedMomentArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const ChannelAccessor<Simd> io(args.extent, task);
    const auto warped = io.load(args.warped, 1, 0);
    const auto target = io.load(args.pairs, 1, 0);
    const auto weight = io.load_shared(args.weights);
    io.store_moments(args.moments, weight, warped, target);
    io.store(args.squared_errors, 1, 0, weight * (warped - target) * (warped - target));
  }
};

// The mean and the variance of the warped image in a packet of windows.
template <class Simd>
struct WindowStatistics {
  using Real = typename Simd::Real;
  Real mean, variance;

  MM_INLINE WindowStatistics(const ChannelAccessor<Simd>& io, const typename Simd::T* moments, Real inverse_weight,
                             Real epsilon) {
    const Real zero = Simd::splat(0);
    mean = inverse_weight * io.load(moments, 3, 0);
    const Real raw_variance = inverse_weight * io.load(moments, 3, 1) - mean * mean;
    variance = (raw_variance < zero ? zero : raw_variance) + epsilon;
  }
};

// Writes what the correlation needs of each window's target, which is the other direction's unwarped image.
template <class Simd>
struct Windows {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = WindowArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const ChannelAccessor<Simd> io(args.extent, task);
    const ChannelAccessor<Simd> other(args.extent, {task.item, 1 - task.pass, task.first_element, nullptr});
    const T* const factors = args.factors + 3 * task.item;
    const Real epsilon = Simd::splat(factors[1]);
    const Real min_weight = Simd::splat(factors[2]);
    const Real weight = io.load_shared(args.weights);
    const Real inverse_weight = 1 / (weight < min_weight ? min_weight : weight);
    const WindowStatistics<Simd> target(other, args.moments, inverse_weight, epsilon);
    io.store(args.windows, 4, 0, inverse_weight);
    io.store(args.windows, 4, 1, target.mean);
    io.store(args.windows, 4, 2, factors[0] * weight / Simd::square_root(target.variance));
    io.store(args.windows, 4, 3, epsilon);
  }
};

// Writes each window's c × cov(w, t) / σ(w), or with Adjoint the gradient of its three moments.
template <class Simd, bool Adjoint>
struct Correlation {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = CorrelationArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const ChannelAccessor<Simd> io(args.extent, task);
    const Real inverse_weight = io.load(args.windows, 4, 0);
    const Real target_mean = io.load(args.windows, 4, 1);
    const WindowStatistics<Simd> warped(io, args.moments, inverse_weight, io.load(args.windows, 4, 3));
    const Real covariance = inverse_weight * io.load(args.moments, 3, 2) - warped.mean * target_mean;
    const Real grad_covariance = io.load(args.windows, 4, 2) / Simd::square_root(warped.variance);
    if constexpr (Adjoint) {
      const Real grad_product = inverse_weight * grad_covariance;
      const Real grad_square = T(-0.5) * grad_product * covariance / warped.variance;
      io.store(args.result, 3, 0, -grad_product * target_mean - 2 * grad_square * warped.mean);
      io.store(args.result, 3, 1, grad_square);
      io.store(args.result, 3, 2, grad_product);
    } else {
      io.store(args.result, 1, 0, grad_covariance * covariance);
    }
  }
};
