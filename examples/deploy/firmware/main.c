/* Runs a classifier with one input and one output, and prints the best class. */
#include <stdio.h>

#include "model.h"

static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(MODEL_ALIGNMENT)));
static MODEL_INPUT_0_TYPE sample[MODEL_INPUT_0_SIZE]; /* zeros here: a sensor would fill it */
static MODEL_OUTPUT_0_TYPE scores[MODEL_OUTPUT_0_SIZE];

int main(void)
{
    int best = 0;
    if (model_run(sample, scores, arena, NULL, NULL, NULL) != 0)
        return 1;
    for (int i = 1; i < MODEL_OUTPUT_0_SIZE; i++)
        if (scores[i] > scores[best])
            best = i;
    printf("class %d\n", best);
    return 0;
}
