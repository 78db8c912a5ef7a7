/* The model "model", compiled by qnn. Link with model.o. */
#ifndef MODEL_QNN_H
#define MODEL_QNN_H

#include <stddef.h>
#include <stdint.h>

#define MODEL_TRIPLE "aarch64-unknown-linux-gnu"
#define MODEL_TARGET "generic"
/* The CPU must have all of these features. Nothing checks that it does. */
#define MODEL_CPU_FEATURES ""
/* If 1, a Linux process must first ask to use AMX, as main.c does. */
#define MODEL_USES_AMX 0

/* The arena and the state must be aligned to this many bytes. */
#define MODEL_ALIGNMENT 64
/* Working memory for one call, whose contents matter neither before nor after it. */
#define MODEL_ARENA_BYTES 320
#define MODEL_ARENA_BYTES_FOR(workers) ((size_t)320 + (size_t)(workers) * 0)
/* Memory that the model keeps from one call to the next. */
#define MODEL_STATE_BYTES 0

/* Tensors are dense and in row-major order. Where there is a scale,
   real value = SCALE * (integer - ZERO_POINT). */
#define MODEL_INPUT_COUNT 1
#define MODEL_OUTPUT_COUNT 1

#define MODEL_INPUT_0_NAME "x"
#define MODEL_INPUT_0_TYPE int8_t
#define MODEL_INPUT_0_DTYPE "int8"
#define MODEL_INPUT_0_RANK 2
#define MODEL_INPUT_0_SHAPE {1, 4}
#define MODEL_INPUT_0_SIZE 4
#define MODEL_INPUT_0_BYTES 4
#define MODEL_INPUT_0_SCALE 0.5
#define MODEL_INPUT_0_ZERO_POINT (3)

#define MODEL_OUTPUT_0_NAME "y"
#define MODEL_OUTPUT_0_TYPE float
#define MODEL_OUTPUT_0_DTYPE "float32"
#define MODEL_OUTPUT_0_RANK 2
#define MODEL_OUTPUT_0_SHAPE {1, 4}
#define MODEL_OUTPUT_0_SIZE 4
#define MODEL_OUTPUT_0_BYTES 16

#ifdef __cplusplus
extern "C" {
#endif

typedef void (*model_kernel)(void *args, int32_t begin, int32_t end, void *scratch);

/* Calls `kernel` on ranges that are not empty and cover [0, count) once, on any threads, and
   returns when all have ended. Worker i must pass (char *)scratch + i * scratch_bytes. */
typedef void (*model_parallel_for)(void *pool, model_kernel kernel, void *args,
    int32_t count, void *scratch, int32_t scratch_bytes);

/* Gives `state` its initial contents. Call it before the first run. */
void model_reset(void *state);

/* Runs the model. Returns 0, or a status for model_error.

   No two buffers may overlap. `state` may be NULL if its size is 0. With `parallel_for` NULL all
   runs on the calling thread; otherwise the arena needs MODEL_ARENA_BYTES_FOR(workers), and
   `pool` is handed to `parallel_for`. Calls that share no arena or state may run at once. */
int32_t model_run(
    const int8_t *input_0,
    float *output_0,
    void *arena, void *state, model_parallel_for parallel_for, void *pool);

static inline const char *model_error(int32_t status)
{
    switch (status) {
    case 0: return "success";
    default: return "unknown status";
    }
}

#ifdef __cplusplus
}
#endif

#endif
