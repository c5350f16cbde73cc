// What a launch passes to every kernel, on either device.
#pragma once

// The first field of every kernel's arguments. A kernel runs for batch_size × pass_count × element_count elements.
struct Extent {
  long long batch_size;
  long long accumulator_stride;  // scalars of `accumulator` per item of the batch
  void* accumulator;             // the buffer that the kernel adds into, or null
  const int* item_shapes;        // (batch, 3): each item's own grid, or null if none is padded
  int pass_count;
  int element_count;
  int grid_shape[3];  // of the buffers, with any padding at the far end of each axis
  int item_shape[3];  // of the current item
  MM_FIELDS(batch_size, accumulator_stride, accumulator, item_shapes, pass_count, element_count, grid_shape, item_shape)

  MM_INLINE void select_item(long long item) {
    MM_UNROLL for (int k = 0; k < 3; ++k) item_shape[k] = item_shapes ? item_shapes[3 * item + k] : grid_shape[k];
  }
};

// One call of a kernel's `run`, which processes the `width` elements from `first_element` on.
template <class T>
struct Task {
  long long item;
  int pass;
  int first_element;
  T* accumulator;  // of this item, or null
};
