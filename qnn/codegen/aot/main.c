/* Runs the model "${name}" once. The arguments are one raw file for each input, and then one for
   each output. Any open sizes follow them. Build it with:

       cc main.c ${name}.o -o ${name}
*/
#include <stdio.h>
#include <stdlib.h>

#include "${name}.h"

${buffers}/* C99 cannot align an array, so these have room to be aligned by hand. */
static unsigned char arena[${NAME}_ARENA_BYTES + ${NAME}_ALIGNMENT];
static unsigned char state[${NAME}_STATE_BYTES + ${NAME}_ALIGNMENT];

/* A tensor without data of its own lies in the arena. */
static const struct {
    void *data;
    size_t offset, bytes, element_bytes;
} tensors[] = {
${tensors}
};

enum { INPUTS = ${NAME}_INPUT_COUNT, TENSORS = INPUTS + ${NAME}_OUTPUT_COUNT };

#ifdef ${NAME}_SIZE_COUNT
enum { SIZES = ${NAME}_GIVEN_SIZE_COUNT };
static int32_t sizes[${NAME}_SIZE_COUNT + 1];

static int read_sizes(char **words)
{
    int i;
    for (i = 0; i != SIZES; i++) {
        char *end;
        long size = strtol(words[i], &end, 10);
        sizes[i] = (int32_t)size;
        if (end == words[i] || *end || size < 0 || size != sizes[i]) {
            fprintf(stderr, "%s: expected a size\n", words[i]);
            return 0;
        }
    }
    return 1;
}

/* Sizes above their bounds get no further than the run, which refuses them. */
static size_t bytes_of(int tensor)
{
    int32_t shape[${rank}];
    size_t bytes = (size_t)${name}_shape(sizes, tensor, shape) * tensors[tensor].element_bytes;
    return bytes < tensors[tensor].bytes ? bytes : tensors[tensor].bytes;
}
#else
enum { SIZES = 0 };
#define read_sizes(words) 1
#define bytes_of(tensor) tensors[tensor].bytes
#endif

static void *aligned(unsigned char *block)
{
    return block + (${NAME}_ALIGNMENT - (uintptr_t)block % ${NAME}_ALIGNMENT) % ${NAME}_ALIGNMENT;
}

static void *data_of(int tensor)
{
    void *own = tensors[tensor].data;
    return own ? own : (unsigned char *)aligned(arena) + tensors[tensor].offset;
}

static int may_use_the_cpu(void)
{
#if ${NAME}_USES_AMX && defined(__linux__)
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    long syscall(long, ...);
    if (syscall(ARCH_PRCTL, (long)REQUEST_PERMISSION, (long)TILE_DATA) != 0) {
        perror("cannot use AMX");
        return 0;
    }
#endif
    return 1;
}

static int read_file(const char *path, void *data, size_t bytes)
{
    FILE *file = fopen(path, "rb");
    int fits;
    if (!file) {
        perror(path);
        return 0;
    }
    fits = fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
    fclose(file);
    if (!fits)
        fprintf(stderr, "%s: expected exactly %lu bytes\n", path, (unsigned long)bytes);
    return fits;
}

static int write_file(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    int written = file && fwrite(data, 1, bytes, file) == bytes;
    if (file && fclose(file) != 0)
        written = 0;
    if (!written)
        perror(path);
    return written;
}

int main(int argc, char **argv)
{
    int32_t status;
    int i;

    if (argc != 1 + TENSORS + SIZES) {
        fprintf(stderr, "usage: ${name} ${usage}\n");
        return 2;
    }
    if (!read_sizes(argv + 1 + TENSORS) || !may_use_the_cpu())
        return 1;
    for (i = 0; i < INPUTS; i++)
        if (!read_file(argv[1 + i], data_of(i), bytes_of(i)))
            return 1;

    ${name}_reset(aligned(state));
    status = ${name}_run(${arguments}, aligned(arena), aligned(state), NULL, NULL);
    if (status != 0) {
        fprintf(stderr, "%s\n", ${name}_error(status));
        return 1;
    }

    for (i = INPUTS; i < TENSORS; i++)
        if (!write_file(argv[1 + i], data_of(i), bytes_of(i)))
            return 1;
    return 0;
}
