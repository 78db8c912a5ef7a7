/* A parallel_for for a model from `qnn build`, on OpenMP. Compile it with -fopenmp, and call:

       int workers = 4;  // with an arena of MODEL_ARENA_BYTES_FOR(workers)
       model_run(input, output, arena, state, openmp_parallel_for, &workers);
*/
#include <omp.h>
#include <stddef.h>
#include <stdint.h>

void openmp_parallel_for(void *pool, void (*kernel)(void *, int32_t, int32_t, void *), void *args,
    int32_t count, void *scratch, int32_t scratch_bytes)
{
#pragma omp parallel num_threads(*(int *)pool)
    {
        int64_t worker = omp_get_thread_num(), workers = omp_get_num_threads();
        int32_t begin = (int32_t)(count * worker / workers);
        int32_t end = (int32_t)(count * (worker + 1) / workers);
        if (begin < end)
            kernel(args, begin, end, (char *)scratch + (size_t)worker * (size_t)scratch_bytes);
    }
}
