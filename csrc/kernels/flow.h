// The flow dφ/dt = V(φ) / (t + (1 − t) μ(φ)) and its exact discrete adjoint.
// A task owns Simd::interleave packets of particles, in one direction, through every step and stage.
#pragma once
#include "kernels/interpolation.h"

// A pass is a direction and an element is a particle. The accumulator is the gradient of `texels`.
template <class T>
struct FlowArguments {
  Extent extent;
  const T* texels;  // (batch, *grid, 4): V, then μ
  const T* points;  // (batch, D, particles), or null for the nodes
  T* displacement;  // (batch, passes, D, particles); the adjoint reads its gradient here
  T* trajectory;    // (batch, passes, step_count − 1, D, particles): the displacement after each step, or null
  T* grad_points;   // (batch, passes, D, particles), or null
  int step_count;
  int is_first_pass_inverse;  // a second pass is always the inverse
  int is_graded;              // whether the steps are uniform in u, where t = u + b u (u − 1), rather than in t
  MM_FIELDS(texels, points, displacement, trajectory, grad_points, step_count, is_first_pass_inverse, is_graded)
};

// An integrator is a Butcher tableau: stage s samples at time c(s) and position Σ a(s, r) × stage r, and the
// step is Σ b(s) × stage s. The tables are local to functions, since device code cannot index a static array.
struct Euler {
  static constexpr int stage_count = 1;
  static MM_INLINE constexpr double a(int, int) { return 0; }
  static MM_INLINE constexpr double b(int) { return 1; }
  static MM_INLINE constexpr double c(int) { return 0; }
};

// The midpoint rule.
struct RK2 {
  static constexpr int stage_count = 2;
  static MM_INLINE constexpr double a(int, int) { return 0.5; }
  static MM_INLINE constexpr double b(int s) { return s; }
  static MM_INLINE constexpr double c(int s) { return s / 2.; }
};

// Kutta's 3/8 rule.
struct RK4 {
  static constexpr int stage_count = 4;
  static MM_INLINE constexpr double a(int s, int r) {
    const double table[4][3] = {{0, 0, 0}, {1. / 3, 0, 0}, {-1. / 3, 1, 0}, {1, -1, 1}};
    return table[s][r];
  }
  static MM_INLINE constexpr double b(int s) {
    const double table[4] = {1. / 8, 3. / 8, 3. / 8, 1. / 8};
    return table[s];
  }
  static MM_INLINE constexpr double c(int s) { return s / 3.; }
};

// The state of one task. Loops use p for a packet, s and r for stages, k for an axis and c for a channel.
template <class Simd, int D, class Integrator>
struct Particles {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  static constexpr int stage_count = Integrator::stage_count;
  static constexpr int packet_count = Simd::interleave;

  struct Stage {
    Cell<Simd, D> cell;
    Real increment[D];          // the time step times the velocity
    Real scale;                 // 1 / (t + (1 − t) μ)
    Real derivative[D][D + 1];  // of V and μ along each axis
  };

  struct Time {
    T t;
    T step_length;  // dt/du times the step of u; negative for the inverse
  };

  const FlowArguments<T>& arguments;
  const Grid<Simd, D> grid;
  const T* const texels;
  const long long pass_index;  // into batch × passes
  const int first_particle;
  const bool is_inverse;
  const T dt;
  const T signed_dt;  // negative for the inverse
  Real origin[packet_count][D], displacement[packet_count][D];
  Stage stages[stage_count][packet_count];

  MM_INLINE Particles(const FlowArguments<T>& args, const Task<T>& task)
      : arguments(args),
        grid(args.extent, 4),
        texels(args.texels + task.item * grid.scalar_count),
        pass_index(task.item * args.extent.pass_count + task.pass),
        first_particle(task.first_element),
        is_inverse(args.is_first_pass_inverse || task.pass),
        dt(T(1) / args.step_count),
        signed_dt(is_inverse ? -dt : dt) {
    if (args.points) {
      load_vectors(args.points, task.item, origin);
    } else {
      MM_ROLLED for (int p = 0; p < packet_count; ++p)
        grid.get_coordinates(first_particle + p * Simd::width, origin[p]);
    }
  }

  // Loads these particles' entries of the (D, particles) array at `index` of `buffer`, or zeros if that is null.
  MM_INLINE void load_vectors(const T* buffer, long long index, Real (&x)[packet_count][D]) const {
    MM_ROLLED for (int p = 0; p < packet_count; ++p) {
      const int count = arguments.extent.element_count;
      const int i = first_particle + p * Simd::width;
      MM_UNROLL for (int k = 0; k < D; ++k)
        x[p][k] = buffer && i < count ? Simd::load(buffer + (index * D + k) * count + i, count - i) : Simd::splat(0);
    }
  }
  MM_INLINE void store_vectors(T* buffer, long long index, const Real (&x)[packet_count][D]) const {
    MM_ROLLED for (int p = 0; p < packet_count; ++p) {
      const int count = arguments.extent.element_count;
      const int i = first_particle + p * Simd::width;
      MM_UNROLL for (int k = 0; k < D; ++k)
        if (buffer && i < count) Simd::store(buffer + (index * D + k) * count + i, x[p][k], count - i);
    }
  }
  // The index into `trajectory` of the displacement after `step`.
  MM_INLINE long long get_trajectory_index(int step) const { return pass_index * (arguments.step_count - 1) + step; }

  // The inverse runs from t = 1 to t = 0.
  MM_INLINE Time get_time(int step, int s) const {
    const T progress = (step + T(Integrator::c(s))) * dt;
    const T u = is_inverse ? 1 - progress : progress;
    const T b = arguments.is_graded ? T(0.65) : T(0);
    return {u + b * u * (u - 1), signed_dt * (1 + b * (2 * u - 1))};
  }

  // Evaluates one step from `displacement`. All packets locate their cells before any loads, to hide latency.
  template <bool WithDerivatives>
  MM_INLINE void evaluate_stages(int step) {
    MM_UNROLL for (int s = 0; s < stage_count; ++s) {
      MM_ROLLED for (int p = 0; p < packet_count; ++p) {
        Real x[D];
        MM_UNROLL for (int k = 0; k < D; ++k) {
          x[k] = displacement[p][k];
          MM_UNROLL for (int r = 0; r < s; ++r) x[k] += T(Integrator::a(s, r)) * stages[r][p].increment[k];
          x[k] += origin[p][k];
        }
        Cell<Simd, D> cell;
        grid.locate_cell(x, cell);
        stages[s][p].cell.offset = cell.offset;
        MM_UNROLL for (int k = 0; k < D; ++k) {
          stages[s][p].cell.fraction[k] = cell.fraction[k];
          if constexpr (WithDerivatives) stages[s][p].cell.inside[k] = cell.inside[k];
        }
      }
      const Time time = get_time(step, s);
      MM_ROLLED for (int p = 0; p < packet_count; ++p) sample_velocity<WithDerivatives>(time, stages[s][p]);
    }
  }

  template <bool WithDerivatives>
  MM_INLINE void sample_velocity(Time time, Stage& stage) const {
    Real value[4], derivative[D][4];
    sample_texels(texels, grid, stage.cell, value, derivative);
    const Real scale = T(1) / (time.t + (1 - time.t) * value[D]);
    MM_UNROLL for (int k = 0; k < D; ++k) stage.increment[k] = time.step_length * value[k] * scale;
    if constexpr (WithDerivatives) {
      stage.scale = scale;
      MM_UNROLL for (int k = 0; k < D; ++k)
        MM_UNROLL for (int c = 0; c <= D; ++c) stage.derivative[k][c] = derivative[k][c];
    }
  }
};

template <class Simd, int D, class Integrator>
struct Flow {
  using T = typename Simd::T;
  using Arguments = FlowArguments<T>;
  static constexpr int width = Simd::width * Simd::interleave;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    Particles<Simd, D, Integrator> particles(args, task);
    particles.load_vectors(nullptr, 0, particles.displacement);
    MM_ROLLED for (int step = 0; step < args.step_count; ++step) {
      if (step) {
        particles.store_vectors(args.trajectory, particles.get_trajectory_index(step - 1), particles.displacement);
      }
      particles.template evaluate_stages<false>(step);
      MM_ROLLED for (int p = 0; p < Simd::interleave; ++p)
        MM_UNROLL for (int k = 0; k < D; ++k)
          MM_UNROLL for (int s = 0; s < Integrator::stage_count; ++s)
            particles.displacement[p][k] += T(Integrator::b(s)) * particles.stages[s][p].increment[k];
    }
    particles.store_vectors(args.displacement, particles.pass_index, particles.displacement);
  }
};

// Recomputes the stages of each step from the trajectory, last step first, and differentiates them in reverse.
template <class Simd, int D, class Integrator>
struct FlowAdjoint {
  using T = typename Simd::T;
  using Real = typename Simd::Real;
  using Arguments = FlowArguments<T>;
  using Accumulator = typename Simd::template GradientAccumulator<1 << D>;
  static constexpr int stage_count = Integrator::stage_count;
  static constexpr int packet_count = Simd::interleave;
  static constexpr int width = Simd::width * packet_count;

  static MM_INLINE void run(const Arguments& args, const Task<T>& task) {
    Particles<Simd, D, Integrator> particles(args, task);
    Accumulator accumulator{task.accumulator, particles.grid.corner_offset};
    Real grad_displacement[packet_count][D], grad_origin[packet_count][D];
    particles.load_vectors(args.displacement, particles.pass_index, grad_displacement);
    particles.load_vectors(nullptr, 0, grad_origin);
    MM_ROLLED for (int step = args.step_count - 1; step >= 0; --step) {
      particles.load_vectors(step ? args.trajectory : nullptr, particles.get_trajectory_index(step - 1),
                             particles.displacement);
      particles.template evaluate_stages<true>(step);
      Real grad_texel[stage_count][packet_count][4];
      MM_ROLLED for (int p = 0; p < packet_count; ++p) {
        Real grad_x[stage_count][D];  // of each stage's position
        MM_UNROLL for (int s = stage_count - 1; s >= 0; --s) {
          const auto& stage = particles.stages[s][p];
          const auto time = particles.get_time(step, s);
          Real(&grad)[4] = grad_texel[s][p];
          MM_UNROLL for (int c = D; c < 4; ++c) grad[c] = Simd::splat(0);
          MM_UNROLL for (int k = 0; k < D; ++k) {
            Real grad_increment = T(Integrator::b(s)) * grad_displacement[p][k];
            MM_UNROLL for (int r = s + 1; r < stage_count; ++r) grad_increment += T(Integrator::a(r, s)) * grad_x[r][k];
            grad[k] = time.step_length * stage.scale * grad_increment;
            grad[D] += grad_increment * stage.increment[k];
          }
          grad[D] *= (time.t - 1) * stage.scale;
          MM_UNROLL for (int k = 0; k < D; ++k) {
            Real sum = grad[D] * stage.derivative[k][D];
            MM_UNROLL for (int c = 0; c < D; ++c) sum += grad[c] * stage.derivative[k][c];
            grad_x[s][k] = sum * stage.cell.inside[k];
          }
        }
        MM_UNROLL for (int s = stage_count - 1; s >= 0; --s) {
          MM_UNROLL for (int k = 0; k < D; ++k) {
            grad_displacement[p][k] += grad_x[s][k];
            grad_origin[p][k] += grad_x[s][k];
          }
        }
      }
      // Neighbouring particles add to overlapping texels. Interleaving the packets hides the store-to-load latency.
      MM_UNROLL for (int s = stage_count - 1; s >= 0; --s) {
        MM_ROLLED for (int p = 0; p < packet_count; ++p) Simd::transpose(grad_texel[s][p]);
        MM_UNROLL for (int q = 0; q < 4; ++q)
          MM_ROLLED for (int p = 0; p < packet_count; ++p)
            scatter_quarter(particles.stages[s][p].cell, q, grad_texel[s][p][q], accumulator);
      }
    }
    accumulator.flush();
    particles.store_vectors(args.grad_points, particles.pass_index, grad_origin);
  }

  static MM_INLINE void scatter_quarter(const Cell<Simd, D>& cell, int q, Real grad, Accumulator& accumulator) {
    Real fraction[D];
    MM_UNROLL for (int k = 0; k < D; ++k) fraction[k] = Simd::broadcast_to_quarter(cell.fraction[k], q);
    accumulator.set_cell(cell.offset);
    distribute_to_corners(fraction, grad, [&](int corner, Real x) MM_LAMBDA { accumulator.add(corner, q, x); });
  }
};
