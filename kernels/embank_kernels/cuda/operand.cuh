// An array that a rendered program reads or writes. Strides count elements.

template <class T> struct Operand {
  T* data;
  i64 row_stride, column_stride;

  // Packs of more than one element are used only where columns are adjacent.
  __device__ T* at(i64 row, i64 column = 0) const {
    return data + row * row_stride + (VECTOR == 1 ? column * column_stride : column);
  }
};
