// For MLX's kernels that learn their number of axes at run time. A shape's numbers past those axes are undefined.

// How many leading axes it takes to hold `size` elements, if each position holds `elements`. Any further axes are 1.
template <class Shape> int count_axes(const Shape& shape, unsigned long long size, unsigned long long elements = 1) {
  int axes = 0;
  _Pragma("unroll 1") while (elements < size && axes < sizeof(Shape) / sizeof(int)) elements *= shape[axes++];
  return axes;
}

// The axes of each array of indices, whose equal shapes follow each other. With one index in all, any answer serves.
template <int ARRAYS, class Shapes> int count_index_axes(const Shapes& shapes, unsigned long long size, unsigned slice) {
  const int needed = count_axes(shapes, size, slice);
  if (ARRAYS < 2 || !needed) return needed;
  int first = 0, again = needed;  // Where the first axis other than 1 is, in the first shape and in the second.
  _Pragma("unroll 1") while (shapes[first] == 1) ++first;
  _Pragma("unroll 1") while (shapes[again] == 1) ++again;
  return again - first;
}

// The offset of an element, given its number in row-major order.
template <class Index> Index locate(int axes, Index element, const int* shape, const long long* strides) {
  Index offset = 0;
  _Pragma("unroll 1") for (int axis = axes - 1; axis > 0; element /= shape[axis--]) {
    offset += element % shape[axis] * Index(strides[axis]);
  }
  return axes ? offset + element * Index(strides[0]) : 0;
}
