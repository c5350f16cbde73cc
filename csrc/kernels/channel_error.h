// The gradient of the squared error between images of several channels, in both directions.
// A task owns one packet of voxels, in every channel.
#pragma once
#include "kernels/pair_sample.h"

template <class T>
struct ChannelErrorArguments {
  Extent extent;
  const T* pairs;         // (batch, 2, channel_count, *grid): fixed, moving
  const T* texels;        // (batch, 2, channel_count, *grid, 4)
  const T* weights;       // (batch, *grid)
  const T* displacement;  // (batch, 2, D, *grid)
  const T* scales;        // (batch, D): voxels per unit of displacement
  T* grad_displacement;   // like `displacement`
  int channel_count;
  MM_FIELDS(pairs, texels, weights, displacement, scales, grad_displacement, channel_count)
};

template <class Simd, int D>
struct ChannelErrorAdjoint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = ChannelErrorArguments<T>;
  static constexpr int width = Simd::width;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const PairSampler<Simd, D> sampler(args, args.extent, task, args.scales + task.item * D);
    Real grad[D] = {};
    MM_ROLLED for (int channel = 0; channel < args.channel_count; ++channel) {
      const auto warped = sampler.sample_channel(args.texels, args.channel_count, channel);
      const Real error = warped.value - sampler.io.load(args.pairs, args.channel_count, channel);
      MM_UNROLL for (int k = 0; k < D; ++k) grad[k] += error * warped.derivative[k];
    }
    MM_UNROLL for (int k = 0; k < D; ++k) sampler.io.store(args.grad_displacement, D, k, 2 * sampler.weight * grad[k]);
  }
};
