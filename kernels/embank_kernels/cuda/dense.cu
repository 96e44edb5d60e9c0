// A rendered program over whole arrays.

extern "C" __global__ void run(i64 rows, i64 columns, Arguments arguments) {
  const i64 row = team_item();
  if (row < rows) apply(arguments, row, columns);
}
