/* The model "${name}", compiled by qnn. Link with ${name}.o. */
#ifndef ${NAME}_QNN_H
#define ${NAME}_QNN_H

#include <stddef.h>
#include <stdint.h>

#define ${NAME}_TRIPLE ${triple}
#define ${NAME}_TARGET ${target}
/* The CPU must have all of these features. Nothing checks that it does. */
#define ${NAME}_CPU_FEATURES ${features}
/* If 1, a Linux process must first ask to use AMX, as main.c does. */
#define ${NAME}_USES_AMX ${uses_amx}

/* The arena and the state must be aligned to this many bytes. */
#define ${NAME}_ALIGNMENT ${alignment}
/* Working memory for one call, whose contents matter neither before nor after it. */
#define ${NAME}_ARENA_BYTES ${arena_bytes}
#define ${NAME}_ARENA_BYTES_FOR(workers) ((size_t)${tensor_bytes} + (size_t)(workers) * ${scratch_bytes})
/* Memory that the model keeps from one call to the next. */
#define ${NAME}_STATE_BYTES ${state_bytes}

/* Tensors are dense and in row-major order. Where there is a scale,
   real value = SCALE * (integer - ZERO_POINT). */
#define ${NAME}_INPUT_COUNT ${input_count}
#define ${NAME}_OUTPUT_COUNT ${output_count}

${tensors}

#ifdef __cplusplus
extern "C" {
#endif

typedef void (*${name}_kernel)(void *args, int32_t begin, int32_t end, void *scratch);

/* Calls `kernel` on ranges that are not empty and cover [0, count) once, on any threads, and
   returns when all have ended. Worker i must pass (char *)scratch + i * scratch_bytes. */
typedef void (*${name}_parallel_for)(void *pool, ${name}_kernel kernel, void *args,
    int32_t count, void *scratch, int32_t scratch_bytes);
${imports}
/* Gives `state` its initial contents. Call it before the first run. */
void ${name}_reset(void *state);

/* Runs the model. Returns 0, or a status for ${name}_error.

   No two buffers may overlap. `state` may be NULL if its size is 0. With `parallel_for` NULL all
   runs on the calling thread; otherwise the arena needs ${NAME}_ARENA_BYTES_FOR(workers), and
   `pool` is handed to `parallel_for`. Calls that share no arena or state may run at once. */
int32_t ${name}_run(
${parameters}${sizes}
    void *arena, void *state, ${name}_parallel_for parallel_for, void *pool);

static inline const char *${name}_error(int32_t status)
{
    switch (status) {
${errors}
    default: return "unknown status";
    }
}

#ifdef __cplusplus
}
#endif

#endif
