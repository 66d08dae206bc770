// For MLX's kernels that learn their number of axes at run time. A shape's numbers past those axes are undefined.

// How many leading axes it takes to hold `size` elements, if each position holds `elements`. Any further axes are 1.
template <class Shape> int count_axes(const Shape& shape, unsigned long long size, unsigned long long elements = 1) {
  int axes = 0;
  _Pragma("unroll 1") while (elements < size && axes < sizeof(Shape) / sizeof(int)) elements *= shape[axes++];
  return axes;
}

// The offset of an element, given its number in row-major order.
template <class Index> Index locate(int axes, Index element, const int* shape, const long long* strides) {
  Index offset = 0;
  _Pragma("unroll 1") for (int axis = axes - 1; axis > 0; element /= shape[axis--]) {
    offset += element % shape[axis] * Index(strides[axis]);
  }
  return axes ? offset + element * Index(strides[0]) : 0;
}
