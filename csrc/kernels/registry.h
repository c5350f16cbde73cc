// The kernels that both devices run. MM_KERNELS(X) calls X(symbol, type) for each, as in
// X(flow_rk4_float_2d, Flow<SimdPacket<float>, 2, RK4>). The device's launch file defines SimdPacket and the
// other MM_ macros first.
//
// A kernel is a struct with the scalar type `T`, the struct `Arguments`, the `width` of a task in elements, and
// `run(arguments, task)`. `Arguments` starts with `Extent extent`, and names its other fields in MM_FIELDS.
#pragma once
#include "kernels/adam.h"
#include "kernels/block_match.h"
#include "kernels/channel_error.h"
#include "kernels/elementwise.h"
#include "kernels/convolution.h"
#include "kernels/flow.h"
#include "kernels/folds.h"
#include "kernels/image_texels.h"
#include "kernels/incompressibility.h"
#include "kernels/monitor.h"
#include "kernels/mutual_information.h"
#include "kernels/pack.h"
#include "kernels/product.h"
#include "kernels/similarity.h"
#include "kernels/statistics.h"
#include "kernels/warp.h"

#define MM_KERNELS_FOR_TYPE(X, T, D)                                                \
  X(pack_##T##_##D##d, TexelCopy<SimdPacket<T>, D, true>)                           \
  X(unpack_##T##_##D##d, TexelCopy<SimdPacket<T>, D, false>)                        \
  X(flow_euler_##T##_##D##d, Flow<SimdPacket<T>, D, Euler>)                         \
  X(flow_rk2_##T##_##D##d, Flow<SimdPacket<T>, D, RK2>)                             \
  X(flow_rk4_##T##_##D##d, Flow<SimdPacket<T>, D, RK4>)                             \
  X(flow_adjoint_euler_##T##_##D##d, FlowAdjoint<SimdPacket<T>, D, Euler>)          \
  X(flow_adjoint_rk2_##T##_##D##d, FlowAdjoint<SimdPacket<T>, D, RK2>)              \
  X(flow_adjoint_rk4_##T##_##D##d, FlowAdjoint<SimdPacket<T>, D, RK4>)              \
  X(axis_product_##T##_##D##d, AxisProduct<T>)                                      \
  X(gains_##T##_##D##d, Gains<T, D>)                                                \
  X(warp_##T##_##D##d, Warp<SimdPacket<T>, D>)                                      \
  X(warp_adjoint_##T##_##D##d, WarpAdjoint<SimdPacket<T>, D>)                       \
  X(block_match_##T##_##D##d, BlockMatch<SimdPacket<T>, D>)                         \
  X(moments_##T##_##D##d, Moments<SimdPacket<T>, D, false>)                         \
  X(moments_adjoint_##T##_##D##d, Moments<SimdPacket<T>, D, true>)                  \
  X(image_texels_##T##_##D##d, ImageTexels<SimdPacket<T>, D>)                       \
  X(warped_moments_##T##_##D##d, WarpedMoments<SimdPacket<T>>)                      \
  X(windows_##T##_##D##d, Windows<SimdPacket<T>>)                                   \
  X(correlation_##T##_##D##d, Correlation<SimdPacket<T>, false>)                    \
  X(correlation_adjoint_##T##_##D##d, Correlation<SimdPacket<T>, true>)             \
  X(channel_error_adjoint_##T##_##D##d, ChannelErrorAdjoint<SimdPacket<T>, D>)      \
  X(histogram_partial_##T##_##D##d, PartialHistogram<SimdPacket<T>, D>)             \
  X(histogram_adjoint_##T##_##D##d, HistogramAdjoint<SimdPacket<T>, D>)             \
  X(constraint_sum_##T##_##D##d, MuConstraint<SimdPacket<T>, D, false, true>)       \
  X(constraint_apply_##T##_##D##d, MuConstraint<SimdPacket<T>, D, false, false>)    \
  X(constraint_adjoint_sum_##T##_##D##d, MuConstraint<SimdPacket<T>, D, true, true>) \
  X(constraint_adjoint_apply_##T##_##D##d, MuConstraint<SimdPacket<T>, D, true, false>) \
  X(monitor_sum_##T##_##D##d, Monitor<SimdPacket<T>, D, true>)                      \
  X(monitor_apply_##T##_##D##d, Monitor<SimdPacket<T>, D, false>)                   \
  X(monitor_adjoint_sum_##T##_##D##d, MonitorAdjoint<SimdPacket<T>, D, true>)       \
  X(monitor_adjoint_apply_##T##_##D##d, MonitorAdjoint<SimdPacket<T>, D, false>)    \
  X(multiply_elements_##T##_##D##d, Elementwise<SimdPacket<T>, true>)               \
  X(add_to_first_channel_##T##_##D##d, Elementwise<SimdPacket<T>, false>)           \
  X(block_correlations_##T##_##D##d, BlockCorrelations<SimdPacket<T>, D>)           \
  X(folds_##T##_##D##d, Folds<SimdPacket<T>, D>)

// The optimiser sees its parameters as one row, and a histogram has two axes for any image.
#define MM_KERNELS_FOR_SCALAR(X, T)                   \
  MM_KERNELS_FOR_TYPE(X, T, 2)                        \
  MM_KERNELS_FOR_TYPE(X, T, 3)                        \
  X(convolution_##T##_2d, Convolution<SimdPacket<T>>) \
  X(quantiles_##T##_2d, Quantiles<SimdPacket<T>>)     \
  X(histogram_sum_##T##_2d, HistogramSum<SimdPacket<T>>) \
  X(information_adjoint_##T##_2d, InformationAdjoint<T>) \
  X(adam_sum_##T##_2d, Adam<SimdPacket<T>, true>)     \
  X(adam_apply_##T##_2d, Adam<SimdPacket<T>, false>)

#define MM_KERNELS(X)             \
  MM_KERNELS_FOR_SCALAR(X, float) \
  MM_KERNELS_FOR_SCALAR(X, double)
