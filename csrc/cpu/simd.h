// On the CPU a SimdPacket is a vector register, with one element in each lane. cuda/simd.h has the same interface.
#pragma once
#include <cmath>
#include <cstring>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define MM_INLINE inline __attribute__((always_inline))
#define MM_LAMBDA __attribute__((always_inline))
#define MM_UNROLL _Pragma("GCC unroll 16")
#define MM_ROLLED _Pragma("GCC unroll 1")

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorType<T, N>::type;

template <int N>
using Indices = std::make_integer_sequence<int, N>;

template <class V, class T>
MM_INLINE V load_unaligned(const T* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V, class T>
MM_INLINE void store_unaligned(T* target, V v) {
  std::memcpy(target, &v, sizeof v);
}

template <class Scalar>
struct SimdPacket {
  using T = Scalar;
#if defined(__AVX512F__)
  static constexpr int width = sizeof(T) == 4 ? 16 : 4;
#elif defined(__AVX2__)
  static constexpr int width = 32 / sizeof(T);
#else
  static constexpr int width = 4;
#endif
  static constexpr int interleave = 8;  // packets that a kernel may process alternately, to hide latency
  using Real = Vector<T, width>;
  using Int = Vector<int, width>;

  static MM_INLINE Real splat(T x) { return x - Real{}; }
  static MM_INLINE Int truncate(Real x) { return __builtin_convertvector(x, Int); }
  static MM_INLINE Real to_real(Int i) { return __builtin_convertvector(i, Real); }
  static MM_INLINE Real square_root(Real x) {
    return build_vector([&](int i) MM_LAMBDA { return std::sqrt(x[i]); });
  }
  // For |x| ≤ 80. In float32 it is 2ⁿ times a polynomial of the remainder, and exactly 1 for 0.
  static MM_INLINE Real exponential(Real x) {
    if constexpr (sizeof(T) == 4) {
      const Int biased_exponent = truncate((x == x ? x : Real{}) * 1.44269504f + 127.5f);
      const Real n = to_real(biased_exponent - 127);
      const Real r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact
      Real series = splat(1);
      MM_UNROLL for (int k = 7; k > 0; --k) series = 1 + (1.f / k) * r * series;
      return series * Real(biased_exponent << 23);
    } else {
      return build_vector([&](int i) MM_LAMBDA { return std::exp(x[i]); });
    }
  }
  static MM_INLINE T add_lanes(Real x) {
    T sum = 0;
    MM_UNROLL for (int i = 0; i < width; ++i) sum += x[i];
    return sum;
  }
  // The index of each lane.
  static MM_INLINE Real iota() {
    return build_vector([](int i) MM_LAMBDA { return T(i); });
  }

  // Only the first `remaining_count` lanes exist in memory. The others load as zero.
  static MM_INLINE Real load(const T* source, int remaining_count) {
    if (__builtin_expect(remaining_count >= width, 1)) return load_unaligned<Real>(source);
    T lanes[width] = {};
    for (int i = 0; i < remaining_count; ++i) lanes[i] = source[i];
    return load_unaligned<Real>(lanes);
  }
  static MM_INLINE void store(T* target, Real x, int remaining_count) {
    if (__builtin_expect(remaining_count >= width, 1)) return store_unaligned(target, x);
    T lanes[width];
    store_unaligned(lanes, x);
    for (int i = 0; i < remaining_count; ++i) target[i] = lanes[i];
  }
  // Loads source[offset] into `low` and source[offset + 1] into `high`, for each lane.
  static MM_INLINE void gather_pairs(const T* source, const Int& offset, Real& low, Real& high) {
    if constexpr (width >= 8) {  // a pair of floats is one load
      // Loads the pairs of lanes `first_lane` and `first_lane` + 1 in each group of four.
      const auto load_pairs = [&](int first_lane) MM_LAMBDA {
        const auto load_pair = [&](int j) MM_LAMBDA {
          return load_unaligned<double>(source + unsigned(offset[first_lane + j / 2 * 4 + j % 2]));
        };
        return Real(build_vector<Vector<double, width / 2>>(load_pair, Indices<width / 2>()));
      };
      const Real a = load_pairs(0);
      const Real b = load_pairs(2);
      low = shuffle<0, 2, 4, 6>(a, b);
      high = shuffle<1, 3, 5, 7>(a, b);
    } else {
      low = build_vector([&](int i) MM_LAMBDA { return source[unsigned(offset[i])]; });
      high = build_vector([&](int i) MM_LAMBDA { return source[unsigned(offset[i]) + 1]; });
    }
  }
  static MM_INLINE void scatter_add(T* target, const Int& offset, Real x) {
    MM_UNROLL for (int i = 0; i < width; ++i) target[unsigned(offset[i])] += x[i];
  }

  // A packet's texels fill four Reals, its quarters. Here quarter q holds the whole texels of lanes q, q + 4
  // and so on, so that a corner is one load and only interpolated results need transposing into channels.
  static MM_INLINE Real load_quarter(const T* texels, const Int& offset, int q) {
    const auto load_texel = [&](int i) MM_LAMBDA {
      return load_unaligned<Texel>(texels + unsigned(offset[q + 4 * i]));
    };
#ifdef __AVX512F__
    if constexpr (width == 16) {
      const Real first_two = _mm512_castps256_ps512(_mm256_set_m128(load_texel(1), load_texel(0)));
      return _mm512_mask_broadcast_f32x4(_mm512_mask_broadcast_f32x4(first_two, 0x0f00, load_texel(2)), 0xf000,
                                         load_texel(3));
    }
#endif
#ifdef __AVX2__
    if constexpr (width == 8) return _mm256_set_m128(load_texel(1), load_texel(0));
#endif
    if constexpr (width == 4) return load_texel(0);
  }
  static MM_INLINE void store_texels(T* texels, const Real (&quarters)[4], int remaining_count) {
    MM_UNROLL for (int i = 0; i < width; ++i)
      if (i < remaining_count) store_unaligned(texels + 4 * i, extract_texel(quarters[i & 3], i & ~3));
  }
  // Repeats each lane's value of `x` across its texel in quarter q.
  static MM_INLINE Real broadcast_to_quarter(Real x, int q) {
    return build_vector([&](int i) MM_LAMBDA { return x[(i & ~3) + q]; });
  }
  // Converts quarters to channels, or channels to quarters.
  static MM_INLINE void transpose(Real (&x)[4]) {
    const Real a = shuffle<0, 4, 1, 5>(x[0], x[1]);
    const Real b = shuffle<0, 4, 1, 5>(x[2], x[3]);
    const Real c = shuffle<2, 6, 3, 7>(x[0], x[1]);
    const Real d = shuffle<2, 6, 3, 7>(x[2], x[3]);
    x[0] = shuffle<0, 1, 4, 5>(a, b);
    x[1] = shuffle<2, 3, 6, 7>(a, b);
    x[2] = shuffle<0, 1, 4, 5>(c, d);
    x[3] = shuffle<2, 3, 6, 7>(c, d);
  }

  // Adds quarters to the texels at a cell's corners. No other thread writes to `texels`.
  // Two corners along the last axis are adjacent in memory. They must arrive in turn, and are added together.
  template <int CornerCount>
  struct GradientAccumulator {
    T* texels;
    const int (&corner_offset)[CornerCount];
    const Int* cell_offset = nullptr;
    Real lower_corner = {};

    MM_INLINE void set_cell(const Int& offset) { cell_offset = &offset; }
    MM_INLINE void add(int c, int q, Real x) {
      if (c < CornerCount / 2) {
        lower_corner = x;
        return;
      }
      T* corner = texels + corner_offset[c - CornerCount / 2];
      MM_UNROLL for (int i = 0; i < width; i += 4)
        add_texel_pair(corner + unsigned((*cell_offset)[q + i]), lower_corner, x, i);
    }
    MM_INLINE void flush() {}
  };

 private:
  using Texel = Vector<T, 4>;
  typedef T UnalignedTexel __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));

  template <class V, class GetLane, int... I>
  static MM_INLINE V build_vector(GetLane get_lane, std::integer_sequence<int, I...>) {
    return V{get_lane(I)...};
  }
  template <class GetLane>
  static MM_INLINE Real build_vector(GetLane get_lane) {
    return build_vector<Real>(get_lane, Indices<width>());
  }
  // Returns lanes i to i + 3, where i is a multiple of 4.
  static MM_INLINE Texel extract_texel(Real x, int i) {
#ifdef __AVX512F__
    if constexpr (width == 16) {
      if (i == 4) return _mm512_maskz_extractf32x4_ps(15, x, 1);
      if (i == 8) return _mm512_maskz_extractf32x4_ps(15, x, 2);
      if (i == 12) return _mm512_maskz_extractf32x4_ps(15, x, 3);
    }
#endif
#ifdef __AVX2__
    if constexpr (width == 8) return i ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x);
#endif
    return Texel{x[i], x[i + 1], x[i + 2], x[i + 3]};
  }
  // Adds lanes i to i + 3 of `low` and of `high` to two adjacent texels.
  static MM_INLINE void add_texel_pair(T* texels, Real low, Real high, int i) {
#ifdef __AVX512F__
    if constexpr (width == 16) {
      const Int lanes = Int{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23} + (i & 8);
      const Real pairs = _mm512_permutex2var_ps(low, __m512i(lanes), high);
      const __m256 pair = i & 4 ? _mm512_maskz_extractf32x8_ps(255, pairs, 1) : load_unaligned<__m256>(&pairs);
      return _mm256_storeu_ps(texels, _mm256_loadu_ps(texels) + pair);
    }
#endif
#ifdef __AVX2__
    if constexpr (width == 8) {
      const Real pair = i ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
      return _mm256_storeu_ps(texels, _mm256_loadu_ps(texels) + pair);
    }
#endif
    *reinterpret_cast<UnalignedTexel*>(texels) += extract_texel(low, i);
    *reinterpret_cast<UnalignedTexel*>(texels + 4) += extract_texel(high, i);
  }
  // Selects the same lanes of a (0 to 3) and b (4 to 7) in each group of four.
  template <int... Selector>
  static MM_INLINE Real shuffle(Real a, Real b) {
    return shuffle<Selector...>(a, b, Indices<width>());
  }
  template <int... Selector, int... I>
  static MM_INLINE Real shuffle(Real a, Real b, std::integer_sequence<int, I...>) {
    constexpr int lanes[] = {(Selector % 4 + Selector / 4 * width)...};
#ifdef __clang__
    return __builtin_shufflevector(a, b, (lanes[I % 4] + I / 4 * 4)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){(lanes[I % 4] + I / 4 * 4)...});
#endif
  }
};
