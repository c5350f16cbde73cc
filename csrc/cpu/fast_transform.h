// The DCT-I and DST-I of any length by FFT. A task owns one packet of lines, with one line in each lane, so no
// value passes between lines. mmkernels/linalg/fast_transform.py computes the tables.
//
// A line of N cells is mirrored to 2N real values, which are the N complex inputs of one DFT.
#pragma once
#include <algorithm>

#include "cpu/layout.h"
#include "cpu/simd.h"

template <class V>
struct Complex {
  V real, imag;

  Complex() = default;
  MM_INLINE Complex(V real, V imag) : real(real), imag(imag) {}
  // GCC copies a trivial struct in pieces of 16 bytes, after which loading a whole vector stalls.
  MM_INLINE Complex(const Complex& z) : real(z.real), imag(z.imag) {}
  MM_INLINE void operator=(const Complex& z) {
    real = z.real;
    imag = z.imag;
  }

  MM_INLINE Complex operator+(const Complex& z) const { return {real + z.real, imag + z.imag}; }
  MM_INLINE Complex operator-(const Complex& z) const { return {real - z.real, imag - z.imag}; }
  template <class T>
  MM_INLINE Complex operator*(const Complex<T>& z) const {
    return {real * z.real - imag * z.imag, real * z.imag + imag * z.real};
  }
  MM_INLINE Complex conjugate() const { return {real, -imag}; }
  MM_INLINE Complex times_i() const { return {-imag, real}; }
};

template <class T>
struct FastTransform {
  const int* radices;                // the factors of fft_length, in the order of the stages; null without an FFT
  const int* output_indices;         // (fft_length): where the stages leave each frequency
  const Complex<T>* roots;           // (fft_length): exp(−2πi k / fft_length)
  const Complex<T>* half_roots;      // (N / 2 + 1): exp(−πi k / N)
  const Complex<T>* chirp;           // (N): exp(−πi k² / N) for Bluestein's algorithm, or null if fft_length is N
  const Complex<T>* chirp_spectrum;  // (fft_length): the DFT of its conjugate, divided by fft_length
  int fft_length;
  int cell_count;  // N, which is one more than the node count if the boundary lies outside the nodes
  int is_cosine;
  int is_transposed;
  MM_FIELDS(radices, output_indices, roots, half_roots, chirp, chirp_spectrum, fft_length, cell_count, is_cosine,
            is_transposed)
};

// Transforms packets of lines in the scratch memory of one thread.
template <class T>
class LineTransformer {
  using Simd = SimdPacket<T>;
  using Real = typename Simd::Real;
  using Value = Complex<Real>;

 public:
  static constexpr int width = Simd::width;

  // The scratch memory holds two sequences and the terms of one butterfly.
  static long long count_scratch_scalars(const FastTransform<T>& transform) {
    return transform.radices ? 3 * (transform.fft_length + 1LL) * 2 * width : 0;
  }

  LineTransformer(const FastTransform<T>& transform, int node_count, T* scratch)
      : transform(transform),
        node_count(node_count),
        first_node(node_count < transform.cell_count),
        first(reinterpret_cast<Value*>(scratch)),
        second(first + transform.fft_length + 1),
        terms(second + transform.fft_length + 1) {}

  // Transforms the first min(line_count, width) columns of a matrix whose rows are `stride` apart.
  void transform_columns(const T* x, T* out, long long stride, int line_count) const {
    Real* nodes = &first->real + first_node;
    for (int i = 0; i < node_count; ++i) nodes[i] = Simd::load(x + i * stride, line_count);
    const Real* modes = transform_lines() + first_node;
    for (int i = 0; i < node_count; ++i) Simd::store(out + i * stride, modes[i], line_count);
  }

  // Transforms the first min(line_count, width) rows of a contiguous matrix. Spare lanes repeat the last row.
  void transform_rows(const T* x, T* out, int line_count) const {
    typename Simd::Int offset;
    for (int lane = 0; lane < width; ++lane) offset[lane] = std::min(lane, line_count - 1) * node_count;
    const int tiled_count = node_count / 4 * 4;
    Real* nodes = &first->real + first_node;
    for (int i = 0; i < tiled_count; i += 4) {
      Real tile[4];
      MM_UNROLL for (int q = 0; q < 4; ++q) tile[q] = Simd::load_quarter(x + i, offset, q);
      Simd::transpose(tile);
      MM_UNROLL for (int q = 0; q < 4; ++q) nodes[i + q] = tile[q];
    }
    for (int i = tiled_count; i < node_count; ++i)
      for (int lane = 0; lane < width; ++lane) nodes[i][lane] = x[offset[lane] + i];
    const Real* modes = transform_lines() + first_node;
    for (int i = 0; i < tiled_count; i += 4) {
      Real tile[4] = {modes[i], modes[i + 1], modes[i + 2], modes[i + 3]};
      Simd::transpose(tile);
      MM_UNROLL for (int lane = 0; lane < width; ++lane) {
        const T* quarter = reinterpret_cast<const T*>(&tile[lane & 3]);
        std::memcpy(out + offset[lane] + i, quarter + (lane & ~3), 4 * sizeof(T));
      }
    }
    for (int i = tiled_count; i < node_count; ++i)
      for (int lane = 0; lane < width; ++lane) out[offset[lane] + i] = modes[i][lane];
  }

 private:
  static constexpr int cached_length = 16384 / sizeof(Value);  // of a sequence whose stages all run in the L1 cache

  const FastTransform<T> transform;
  const int node_count;
  const int first_node;  // the index of node 0, counted from the boundary
  Value* const first;
  Value* const second;
  Value* const terms;

  // Transforms the N + 1 values from boundary to boundary in `first`, and returns the address of the result.
  const Real* transform_lines() const {
    const int n = transform.cell_count;
    // The cosine transform is a symmetric matrix times the trapezoid weights W, so its transpose is W T / W.
    const T end_weight = transform.is_transposed ? 0.5 : 1;
    const auto weight_ends = [&](Real* line, T weight) {
      for (const int i : {0, n}) line[i] = transform.is_cosine ? line[i] * weight : Real{};
    };
    Real* line = &first->real;
    weight_ends(line, 1 / end_weight);
    const T sign = transform.is_cosine ? 1 : -1;
    for (int i = 1; i < n; ++i) line[2 * n - i] = sign * line[i];
    const int* indices = transform.output_indices;
    if (transform.chirp) {
      convolve_with_chirp();
      separate_modes(line, [&](int k) MM_LAMBDA { return second[indices[k]].conjugate() * transform.chirp[k]; });
    } else {
      compute_fft(first, n, transform.radices);
      line = &second->real;
      separate_modes(line, [&](int k) MM_LAMBDA { return first[indices[k]]; });
    }
    weight_ends(line, end_weight);
    return line;
  }

  // Bluestein's algorithm: writes the conjugate of (`first` × chirp) ∗ conjugate chirp to `second`, in FFT order.
  void convolve_with_chirp() const {
    const int n = transform.cell_count;
    const int length = transform.fft_length;
    for (int k = 0; k < n; ++k) first[k] = first[k] * transform.chirp[k];
    std::fill(first + n, first + length, Value{});
    compute_fft(first, length, transform.radices);
    for (int k = 0; k < length; ++k)
      second[k] = (first[transform.output_indices[k]] * transform.chirp_spectrum[k]).conjugate();
    compute_fft(second, length, transform.radices);
  }

  // Writes the N + 1 modes of the mirrored line, from the DFT of its even samples plus i times its odd samples.
  template <class GetFrequency>
  MM_INLINE void separate_modes(Real* modes, GetFrequency get_frequency) const {
    const int n = transform.cell_count;
    const bool is_cosine = transform.is_cosine;
    for (int k = 0; k <= n / 2; ++k) {
      const Value a = get_frequency(k);
      const Value b = get_frequency(k ? n - k : 0).conjugate();
      const Value even = a + b;
      const Value odd = (b - a).times_i() * transform.half_roots[k];
      modes[k] = is_cosine ? T(0.25) * (even.real + odd.real) : T(-0.25) * (even.imag + odd.imag);
      modes[n - k] = T(0.25) * (is_cosine ? even.real - odd.real : even.imag - odd.imag);
    }
  }

  // An in-place FFT by decimation in frequency, depth first until a block fits the cache.
  void compute_fft(Value* z, int length, const int* radix) const {
    for (int span = length; span > 1; span /= *radix++) {
      if (span < length && length > cached_length) {
        for (int block = 0; block < length; block += span) compute_fft(z + block, span, radix);
        return;
      }
      switch (*radix) {
        case 2: apply_stage<2>(z, length, span, 2); break;
        case 3: apply_stage<3>(z, length, span, 3); break;
        case 4: apply_stage<4>(z, length, span, 4); break;
        case 5: apply_stage<5>(z, length, span, 5); break;
        case 7: apply_stage<7>(z, length, span, 7); break;
        default: apply_stage<0>(z, length, span, *radix);
      }
    }
  }

  // Splits each DFT of `span` values into `radix` shorter ones. Radix is `radix`, or 0 for any odd number.
  template <int Radix>
  void apply_stage(Value* z, int length, int span, int radix) const {
    const Complex<T>* const roots = transform.roots;
    const int stride = span / radix;
    const int root_stride = transform.fft_length / span;
    for (Value* block = z; block < z + length; block += span) {
      for (int j = 0; j < stride; ++j) {
        Value* const x = block + j;
        const auto store_output = [&](int k, const Value& y) MM_LAMBDA {
          x[k * stride] = k && stride > 1 ? y * roots[k * j * root_stride] : y;
        };
        if constexpr (Radix == 2) {
          const Value difference = x[0] - x[stride];
          store_output(0, x[0] + x[stride]);
          store_output(1, difference);
        } else if constexpr (Radix == 4) {
          const Value even_sum = x[0] + x[2 * stride];
          const Value even_difference = x[0] - x[2 * stride];
          const Value odd_sum = x[stride] + x[3 * stride];
          const Value odd_difference = (x[stride] - x[3 * stride]).times_i();
          store_output(0, even_sum + odd_sum);
          store_output(1, even_difference - odd_difference);
          store_output(2, even_sum - odd_sum);
          store_output(3, even_difference + odd_difference);
        } else {
          compute_odd_butterfly<Radix>(x, stride, Radix ? Radix : radix, roots, stride * root_stride, store_output);
        }
      }
    }
  }

  // Outputs k and radix − k share a cosine sum over x[j] + x[radix − j], and a sine sum over their differences.
  template <int Radix, class StoreOutput>
  MM_INLINE void compute_odd_butterfly(const Value* x, int stride, int radix, const Complex<T>* roots,
                                       int root_stride, StoreOutput store_output) const {
    constexpr int row_count = Radix ? Radix / 2 : 2;  // pairs of outputs that are summed in registers at once
    const int half = radix / 2;
    const int root_count = radix * root_stride;
    Value local_terms[Radix + 1];
    Value* const pairs = Radix ? local_terms : terms;
    const Value origin = x[0];
    Value total = origin;
    for (int j = 0; j < half; ++j) {
      const Value a = x[(j + 1) * stride];
      const Value b = x[(radix - 1 - j) * stride];
      pairs[2 * j] = a + b;
      pairs[2 * j + 1] = a - b;
      total = total + pairs[2 * j];
    }
    store_output(0, total);
    for (int k = 1; k <= half; k += row_count) {
      Value cosine_sum[row_count], sine_sum[row_count] = {};
      unsigned root_index[row_count] = {};
      MM_UNROLL for (int r = 0; r < row_count; ++r) cosine_sum[r] = origin;
      for (int j = 0; j < half; ++j) {
        MM_UNROLL for (int r = 0; r < row_count; ++r) {
          root_index[r] += (k + r) * root_stride;
          root_index[r] = std::min(root_index[r], root_index[r] - root_count);  // modulo root_count
          const Complex<T> root = roots[root_index[r]];
          cosine_sum[r].real += root.real * pairs[2 * j].real;
          cosine_sum[r].imag += root.real * pairs[2 * j].imag;
          sine_sum[r].real += root.imag * pairs[2 * j + 1].real;
          sine_sum[r].imag += root.imag * pairs[2 * j + 1].imag;
        }
      }
      MM_UNROLL for (int r = 0; r < row_count; ++r) {
        if (k + r > half) break;
        store_output(k + r, cosine_sum[r] + sine_sum[r].times_i());
        store_output(radix - k - r, cosine_sum[r] - sine_sum[r].times_i());
      }
    }
  }
};
