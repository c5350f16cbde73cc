// In CUDA a SimdPacket has one lane, since a thread processes one element. cpu/simd.h documents the interface.
#pragma once

#define MM_INLINE __device__ __forceinline__
#define MM_LAMBDA
#define MM_UNROLL _Pragma("unroll")
#define MM_ROLLED _Pragma("unroll 1")

// The read-only cache is not coherent with the writes of a program's earlier steps.
#ifdef MM_IS_PROGRAM
#define MM_LOAD_READ_ONLY(address) *(address)
#else
#define MM_LOAD_READ_ONLY(address) __ldg(address)
#endif

// A texel is loaded 16 bytes at a time. Buffers of texels are whole allocations, so they are aligned.
MM_INLINE float read_channel(const float* texel, int q) {
  const float4 x = MM_LOAD_READ_ONLY(reinterpret_cast<const float4*>(texel));
  return q == 0 ? x.x : q == 1 ? x.y : q == 2 ? x.z : x.w;
}
MM_INLINE double read_channel(const double* texel, int q) {
  const double2 x = MM_LOAD_READ_ONLY(reinterpret_cast<const double2*>(texel) + q / 2);
  return q % 2 ? x.y : x.x;
}

template <int ChannelCount, class T>
MM_INLINE void add_to_texel(T* texel, const T (&x)[4]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(T) == 4) atomicAdd(reinterpret_cast<float4*>(texel), float4{x[0], x[1], x[2], x[3]});
  else
#endif
    MM_UNROLL for (int q = 0; q < ChannelCount; ++q) atomicAdd(texel + q, x[q]);
}

template <class Scalar>
struct SimdPacket {
  using T = Scalar;
  static constexpr int width = 1;
  static constexpr int interleave = 1;
  using Real = T;
  using Int = int;

  static MM_INLINE Real splat(T x) { return x; }
  static MM_INLINE Int truncate(Real x) { return Int(x); }
  static MM_INLINE Real to_real(Int i) { return Real(i); }
  static MM_INLINE Real square_root(Real x) { return sqrt(x); }
  static MM_INLINE Real exponential(Real x) { return exp(x); }
  static MM_INLINE T add_lanes(Real x) { return x; }
  static MM_INLINE Real iota() { return 0; }

  static MM_INLINE Real load(const T* source, int remaining_count) { return remaining_count > 0 ? *source : 0; }
  static MM_INLINE void store(T* target, Real x, int remaining_count) {
    if (remaining_count > 0) *target = x;
  }
  static MM_INLINE void gather_pairs(const T* source, Int offset, Real& low, Real& high) {
    low = source[offset];
    high = source[offset + 1];
  }
  static MM_INLINE void scatter_add(T* target, Int offset, Real x) { atomicAdd(target + offset, x); }

  // A quarter is a channel. The compiler merges the four reads of a texel into one.
  static MM_INLINE Real load_quarter(const T* texels, Int offset, int q) { return read_channel(texels + offset, q); }
  static MM_INLINE void store_texels(T* texels, const Real (&x)[4], int remaining_count) {
    if (remaining_count > 0) *reinterpret_cast<Texel*>(texels) = {x[0], x[1], x[2], x[3]};
  }
  static MM_INLINE Real broadcast_to_quarter(Real x, int) { return x; }
  static MM_INLINE void transpose(Real (&)[4]) {}

  // Adds to the texels at a cell's corners: in registers while the cell is the same, and by atomics when it changes.
  template <int CornerCount>
  struct GradientAccumulator {
    static constexpr int channel_count = CornerCount == 4 ? 3 : 4;  // V and μ
    T* texels;
    const int (&corner_offset)[CornerCount];
    Int cell_offset = -1;
    Real pending[CornerCount][4] = {};

    MM_INLINE void set_cell(Int offset) {
      if (offset != cell_offset) flush();
      cell_offset = offset;
    }
    MM_INLINE void add(int c, int q, Real x) {
      if (q < channel_count) pending[c][q] += x;
    }
    MM_INLINE void flush() {
      if (cell_offset < 0) return;
      MM_UNROLL for (int c = 0; c < CornerCount; ++c) {
        add_to_texel<channel_count>(texels + corner_offset[c] + cell_offset, pending[c]);
        MM_UNROLL for (int q = 0; q < channel_count; ++q) pending[c][q] = 0;
      }
    }
  };

 private:
  struct alignas(16) Texel {
    T x, y, z, w;
  };
};
