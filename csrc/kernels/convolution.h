// A layer of a U-Net: nearest upsampling, concatenation, a 3×3 convolution with zero padding, and a leaky ReLU.
// A task owns every channel of a tile of consecutive pixels of the result. Its lanes are channels.
#pragma once
#include "kernels/task.h"

template <class T>
struct ConvolutionArguments {
  Extent extent;
  const T* x;        // (batch, height, width, channels)
  const T* coarse;   // (batch, ⌈height / 2⌉, ⌈width / 2⌉, coarse channels), or null
  const T* filters;  // (sets, blocks, rows, 16): the weights by tap and input channel, the bias, the slope, then zeros
  T* out;            // (batch, out height, out width, out channels)
  int height;
  int width;
  int channel_count;
  int coarse_channel_count;
  int out_channel_count;
  int stride;
  int row_count;
  int items_per_set;
  MM_FIELDS(x, coarse, filters, out, height, width, channel_count, coarse_channel_count, out_channel_count,
            stride, row_count, items_per_set)
};

template <class Simd>
struct Convolution {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = ConvolutionArguments<T>;
  static constexpr int width = 1;
  static constexpr int tile_size = 6;    // pixels; with two packets of channels, their sums fill AVX2's registers
  static constexpr int block_size = 16;  // output channels whose filters are contiguous

  // The row and the column of `x` at the first tap of each pixel. The last pixel repeats to fill a tile.
  struct Tile {
    int rows[tile_size];
    int columns[tile_size];
    int pixel_count;
    T* out;
  };

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    const int out_width = (args.width - 1) / args.stride + 1;
    const int out_size = ((args.height - 1) / args.stride + 1) * out_width;
    const int first_pixel = task.first_element * tile_size;
    Tile tile;
    tile.pixel_count = out_size - first_pixel;
    tile.out = args.out + (task.item * out_size + first_pixel) * args.out_channel_count;
    MM_UNROLL for (int p = 0; p < tile_size; ++p) {
      const int pixel = p < tile.pixel_count ? first_pixel + p : out_size - 1;
      tile.rows[p] = pixel / out_width * args.stride - 1;
      tile.columns[p] = pixel % out_width * args.stride - 1;
    }
    int channel = 0;
    for (; channel + Simd::width < args.out_channel_count; channel += 2 * Simd::width)
      compute_channels<2>(args, task.item, tile, channel);
    if (channel < args.out_channel_count) compute_channels<1>(args, task.item, tile, channel);
  }

  template <int PacketCount>
  static MM_INLINE void compute_channels(const Arguments& args, long long item, const Tile& tile, int first_channel) {
    const T* zeros = args.filters + (9 * (args.coarse_channel_count + args.channel_count) + 2) * block_size;
    const long long first_block = item / args.items_per_set * ((args.out_channel_count - 1) / block_size + 1);
    const T* filters[PacketCount];  // at the next row
    Real sums[tile_size][PacketCount];
    MM_UNROLL for (int q = 0; q < PacketCount; ++q) {
      const int channel = first_channel + q * Simd::width;
      const long long block = first_block + channel / block_size;
      filters[q] = args.filters + block * args.row_count * block_size + channel % block_size;
      MM_UNROLL for (int p = 0; p < tile_size; ++p) sums[p][q] = Simd::splat(0);
    }

    // Each tap reads `coarse`, then `x`. A pixel in the padding reads `zeros`.
    MM_ROLLED for (int part = 0; part < 18; ++part) {
      const int tap = part / 2;
      const int shift = 1 - part % 2;
      const int channel_count = shift ? args.coarse_channel_count : args.channel_count;
      if (!channel_count) continue;
      const int source_width = (args.width + shift) >> shift;
      const int source_height = (args.height + shift) >> shift;
      const T* source = (shift ? args.coarse : args.x) + item * source_height * source_width * channel_count;
      const T* pixels[tile_size];
      MM_UNROLL for (int p = 0; p < tile_size; ++p) {
        const int row = tile.rows[p] + tap / 3;
        const int column = tile.columns[p] + tap % 3;
        const bool is_inside = unsigned(row) < unsigned(args.height) && unsigned(column) < unsigned(args.width);
        const long long pixel = (row >> shift) * source_width + (column >> shift);
        pixels[p] = is_inside ? source + pixel * channel_count : zeros;
      }
      MM_ROLLED for (long long c = 0; c < channel_count; ++c) {
        Real weights[PacketCount];
        MM_UNROLL for (int q = 0; q < PacketCount; ++q) {
          weights[q] = Simd::load(filters[q], Simd::width);
          filters[q] += block_size;
        }
        MM_UNROLL for (int p = 0; p < tile_size; ++p) {
          MM_UNROLL for (int q = 0; q < PacketCount; ++q) sums[p][q] += pixels[p][c] * weights[q];
        }
      }
    }

    MM_UNROLL for (int q = 0; q < PacketCount; ++q) {
      const int channel = first_channel + q * Simd::width;
      const Real bias = Simd::load(filters[q], Simd::width);
      const Real slope = Simd::load(filters[q] + block_size, Simd::width);
      MM_UNROLL for (int p = 0; p < tile_size; ++p) {
        const Real sum = sums[p][q] + bias;
        if (p < tile.pixel_count) {
          Simd::store(tile.out + p * args.out_channel_count + channel, sum > Simd::splat(0) ? sum : slope * sum,
                      args.out_channel_count - channel);
        }
      }
    }
  }
};
