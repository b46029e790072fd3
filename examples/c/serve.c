/* Runs a model that takes one float32 tensor and gives one, on an input filled with ones.
 *
 *     serve MODEL.kiln [DEVICE]
 */
#include <kilnrt/capi/kilnrt.h>
#include <stdio.h>
#include <stdlib.h>

enum { most_axes = 8, shown = 8 };

typedef struct {
  float* values;
  size_t count;
} Result;

static void check(kilnrt_status status) {
  if (status == KILNRT_OK) return;
  fprintf(stderr, "%s\n", kilnrt_last_error());
  exit(1);
}

/* The engine asks for each result's memory as soon as it knows the shape. */
static void allocate(void* user, size_t index, kilnrt_tensor* tensor) {
  Result* results = user;
  tensor->data = results[index].values = malloc(kilnrt_tensor_bytes(tensor));
  tensor->location = KILNRT_ON_HOST;
  results[index].count = kilnrt_tensor_bytes(tensor) / sizeof(float);
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: serve MODEL.kiln [DEVICE]\n");
    return 2;
  }
  const kilnrt_options options = {.size = sizeof options, .device = argc > 2 ? argv[2] : NULL};
  kilnrt_engine* engine;
  check(kilnrt_load(argv[1], &options, &engine));

  kilnrt_tensor input, output;
  check(kilnrt_input_type(engine, 0, &input));
  check(kilnrt_output_type(engine, 0, &output));
  if (input.dtype != KILNRT_FLOAT32 || output.dtype != KILNRT_FLOAT32 || input.rank > most_axes ||
      kilnrt_output_count(engine) != 1) {
    fprintf(stderr, "this example needs a model from one float32 tensor to one other\n");
    return 1;
  }

  int64_t shape[most_axes];
  for (int axis = 0; axis < input.rank; ++axis) shape[axis] = input.shape[axis] < 0 ? 2 : input.shape[axis];
  input.shape = shape;
  float* ones = malloc(kilnrt_tensor_bytes(&input));
  for (size_t i = 0; ones && i < kilnrt_tensor_bytes(&input) / sizeof(float); ++i) ones[i] = 1;
  input.data = ones;

  Result result = {0};
  const kilnrt_call call = {.inputs = &input, .input_count = 1, .allocate = allocate, .user = &result};
  check(kilnrt_run(engine, &call));
  for (size_t i = 0; i < result.count && i < shown; ++i) printf("%.7g\n", result.values[i]);

  free(result.values);
  free(ones);
  kilnrt_engine_free(engine);
  return 0;
}
